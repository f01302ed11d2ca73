import json
import tracemalloc

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from support.models import load_reference, random_reference, reference_logits, saved_logits
from tokenizers import ByteLevelBPETokenizer, Tokenizer

import ane_train
from ane_train import Error, formats

TOKENS = np.random.default_rng(0).integers(0, 320, (2, 40))
NORM, EMBEDDING = "model.norm.weight", "model.embed_tokens.weight"
TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
TEXT = "The year 2024 isn't over:  naïve\n\ncafés."


def saved(folder, kind="llama", without=(), **settings):
    random_reference(kind).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config = {key: value for key, value in config.items() if key not in without} | settings
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_tokenizer(folder):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT] * 3, 300, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def test_a_saved_model_gives_the_same_logits(tmp_path):
    reference = random_reference("llama3")
    load_reference(reference, tmp_path / "in").save(tmp_path / "out")
    np.testing.assert_array_equal(saved_logits(tmp_path / "out", TOKENS), reference_logits(reference, TOKENS))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_shards_load_in_their_stored_dtype(dtype, tmp_path):
    reference = random_reference("qwen3").to(getattr(torch, dtype))
    reference.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    model = ane_train.load(tmp_path)
    for name, parameter in reference.named_parameters():
        assert model.parameters[name].dtype.name == dtype and model.parameters[name].flags.writeable
        np.testing.assert_array_equal(model.parameters[name].astype(np.float32), parameter.detach().float())
    shard = min(tmp_path.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(Error, match=f"{shard.name}: the file is missing"):
        ane_train.load(tmp_path)


def test_saving_never_holds_a_second_copy(tmp_path):
    model = load_reference(random_reference(num_hidden_layers=12).to(torch.bfloat16), tmp_path / "in")
    model.add_adapter(4)
    tracemalloc.start()
    model.save(tmp_path / "out")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 * model.config.parameter_count() / 5


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("llama", {"rope_theta": 100000, "rope_scaling": None, "pretraining_tp": 2}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("qwen2", {"rope_theta": 5e4, "sliding_window": 4, "use_sliding_window": False}),
    ],
)
def test_old_configs_mean_what_they_mean_to_transformers(kind, settings, tmp_path):
    absent = ("rope_parameters", "rms_norm_eps", "layer_types", "tie_word_embeddings", "mlp_bias")
    ane_train.load(saved(tmp_path / "in", kind, absent, **settings)).save(tmp_path / "out")
    np.testing.assert_array_equal(
        saved_logits(tmp_path / "out", TOKENS), saved_logits(tmp_path / "in", TOKENS)
    )


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_absent_head_settings_take_the_defaults_of_transformers(kind, tmp_path):
    absent = ("head_dim", "num_key_value_heads", "max_position_embeddings")
    config = formats.peek_config(saved(tmp_path, kind, absent, num_attention_heads=64, hidden_size=256))
    expected = transformers.AutoConfig.from_pretrained(tmp_path)
    assert [getattr(config, name) for name in absent] == [getattr(expected, name, 4) for name in absent]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "alpha": 1}}, "alpha"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 2.0}}, "low_freq_factor"),
        ({"rope_parameters": {"mrope_section": [1, 2]}}, "mrope_section"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ({"hidden_size": "96"}, "hidden_size"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(settings, named, tmp_path):
    with pytest.raises(Error, match=f"config.json: .*{named}"):
        ane_train.load(saved(tmp_path, **settings))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, f"missing: {NORM}"),
        ({"score.weight": np.ones(2, np.float32)}, "unexpected: score.weight"),
        ({NORM: np.ones(95, np.float32)}, rf"{NORM} is \[95\], not \[96\]"),
        ({NORM: np.ones(96, np.int8)}, f"{NORM} is I8"),
        ({NORM: np.r_[np.ones(95), np.inf].astype(np.float16)}, rf"{NORM} is not finite.*inf at \[95\]"),
        ({"lm_head.weight": np.ones((319, 96), np.float32)}, r"lm_head.weight is \[319, 96\]"),
    ],
)
def test_faulty_tensors_are_named(changes, message, tmp_path):
    path = saved(tmp_path, "llama3") / "model.safetensors"
    save_file(
        {name: tensor for name, tensor in (load_file(path) | changes).items() if tensor is not None}, path
    )
    with pytest.raises(Error, match=message):
        ane_train.load(tmp_path)


@pytest.mark.parametrize("names", [["lm_head.weight"], ["lm_head.weight", EMBEDDING]])
def test_a_tied_matrix_loads_under_either_name(names, tmp_path):
    path = saved(tmp_path, "qwen3") / "model.safetensors"
    tensors = load_file(path) | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(16, np.float32)}
    embedding = tensors.pop(EMBEDDING)
    save_file(tensors | dict.fromkeys(names, embedding), path)
    np.testing.assert_array_equal(ane_train.load(tmp_path).parameters[EMBEDDING], embedding)


def test_a_file_short_by_four_bytes_is_refused(tmp_path):
    path = saved(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(Error, match=r"model\.safetensors: is cut short"):
        ane_train.load(tmp_path)


def test_pickles_are_refused_with_the_way_out(tmp_path):
    (saved(tmp_path) / "model.safetensors").unlink()
    torch.save({}, tmp_path / "pytorch_model.bin")
    for source in (tmp_path, tmp_path / "pytorch_model.bin"):
        with pytest.raises(Error, match=r"pickle.*save_pretrained"):
            ane_train.load(source)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows_is_read(encoding, tmp_path):
    write_tokenizer(saved(tmp_path))
    clean = ane_train.load(tmp_path)
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding)
    model = ane_train.load(tmp_path)
    assert (model.config, model.tokenizer_files) == (clean.config, clean.tokenizer_files)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_a_bare_tokenizer_keeps_its_ids_in_transformers(kind, tmp_path, caplog):
    tokenizer = write_tokenizer(saved(tmp_path / "in", kind))
    formats.export(ane_train.load(tmp_path / "in"), tmp_path / "out", allow="other-tokens")
    assert ('allow="other-tokens"' in caplog.text) == (kind == "qwen2")
    loader = transformers.PreTrainedTokenizerFast if kind == "qwen2" else transformers.AutoTokenizer
    exported = loader.from_pretrained(tmp_path / "out")
    assert exported.encode(TEXT) == tokenizer.encode(TEXT).ids
    assert exported.eos_token_id == 0


def test_the_chat_template_and_stop_tokens_are_exported(tmp_path):
    source = saved(tmp_path / "in", "qwen3", eos_token_id=[0, 7])
    (source / "generation_config.json").unlink()
    original = transformers.PreTrainedTokenizerFast(
        tokenizer_object=write_tokenizer(source), eos_token="<|endoftext|>", chat_template=TEMPLATE
    )
    original.save_pretrained(source)
    ane_train.load(source).save(tmp_path / "out")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    chat = [{"role": "user", "content": TEXT}]
    assert exported.apply_chat_template(chat) == original.apply_chat_template(chat)
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [0, 7]


def test_scratch_keeps_the_shape_and_tokenizer_and_needs_no_weights(tmp_path):
    write_tokenizer(saved(tmp_path, "qwen2"))
    pretrained = ane_train.load(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    model = ane_train.load(tmp_path, scratch=True)
    assert (model.config, model.tokenizer_files) == (pretrained.config, pretrained.tokenizer_files)
    assert pretrained.pretrained and not model.pretrained
    assert (model.parameters[NORM] == 1).all()


@pytest.mark.slow
def test_smollm2_comes_back_unchanged(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ane_train.load(name).save(tmp_path)
    chat = [{"role": "user", "content": f"{TEXT} Steps:\n\n1. Go"}]
    original = transformers.PreTrainedTokenizerFast.from_pretrained(name).apply_chat_template(chat)[
        "input_ids"
    ]
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(chat)["input_ids"]
    assert exported == original
    np.testing.assert_array_equal(saved_logits(tmp_path, [original]), saved_logits(name, [original]))

"""`--chat-template`, `--add-tokens`, and markers that the base never learnt, from a run to its exports."""

import dataclasses
import json
import shutil

import mlx_lm
import numpy as np
import peft
import pytest
import torch
import transformers
from support import runs
from support.gguf_programs import llama_ids, llama_reply
from support.models import reference_logits
from support.text_data import conversation, make_tokenizer, write_jsonl

import ane_train
from ane_train.cli.main import main
from ane_train.data import Tokenizer
from ane_train.formats import export
from ane_train.model import Model

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ '<|' + message.role + '|>' + message.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
TOKENS = ["<|user|>", "<|assistant|>", "<|end|>", "<place>"]
PLAIN = make_tokenizer("llama3", chat_template=None)
SIZE = PLAIN.vocab_size
REPLY = "a<place>"
CHATS = [{"messages": conversation(f"cat {n}", REPLY)} for n in range(24)]
QUICK = {"device": "emulator", "sample_tokens": 0, "quiet": True, "lora_rank": 4, "lr": 0.02, "steps": 2}


def base(tokenizer=PLAIN, **config):
    settings = {"vocab_size": tokenizer.vocab_size, "residual_scale": 1.0} | config
    model = Model.random(dataclasses.replace(runs.CONFIG, **settings), 0, "base")
    for table in model.config.network.token_tables:
        model.parameters[table] *= 25  # or no adapter could make a frozen row's token likely
    model.tokenizer_files, model.pretrained = dict(tokenizer.files), True
    return model


def prepare(folder, **config):
    base(**config).save(folder / "base")
    (folder / "chat.jinja").write_text(TEMPLATE)
    return {"chat_template": folder / "chat.jinja", "add_tokens": TOKENS}


@pytest.fixture(scope="module", params=[(4, True), (4, False), (0, False)], ids=["tied", "untied", "full"])
def taught(request, tmp_path_factory):
    """The folder with a base and a run that has taught it."""
    folder, (rank, tied) = tmp_path_factory.mktemp("taught"), request.param
    options = QUICK | prepare(folder, tie_word_embeddings=tied) | {"lora_rank": rank, "steps": 40}
    ane_train.finetune(folder / "base", CHATS, out=folder / "run", **options)
    (folder / "chat.jinja").unlink()
    return folder


def prompt_in(tokenizer):
    return tokenizer.apply_chat_template(
        conversation("cat 99"), add_generation_prompt=True, return_dict=False
    )


def test_the_run_answers_stops_and_is_scored(taught):
    model = ane_train.load(taught / "run")
    assert model.config.vocab_size == SIZE + 4
    assert ane_train.generate(model, "cat 99", device="emulator", max_tokens=20) == REPLY
    best = min(record["val_loss"] for record in runs.metrics(taught / "run") if "val_loss" in record)
    assert ane_train.evaluate(taught / "run", device="emulator")["loss"] == pytest.approx(best, abs=2e-3)
    assert ane_train.evaluate(taught / "run", CHATS, device="emulator")["tokens"] == 3 * len(CHATS)


def test_the_base_is_scored_beside_the_run_as_the_run_began(taught, capsys):
    names = [taught / "base", taught / "run"]
    before, after = runs.evaluation("--model", *names)
    assert before["loss"] == pytest.approx(runs.report(taught / "run")["initial_val_loss"], abs=2e-3)
    assert before["given"] == {"run": str(names[1]), "chat_template": True, "tokens": TOKENS}
    assert "given" not in after
    data = write_jsonl(taught / "test.jsonl", CHATS[:3])
    assert main(["eval", "--device", "emulator", "--model", *map(str, names), "--data", str(data)]) == 0
    footnote = f"* {names[0]} was given the chat template and the 4 new tokens of {names[1]}, untrained"
    assert footnote in capsys.readouterr().out


@pytest.mark.parametrize("taught", [(4, False)], ids=["untied"], indirect=True)
def test_another_model_gets_the_runs_template_only_where_it_needs_one(taught):
    (other := base(tie_word_embeddings=False)).name = "other"

    def scored(data, model=other, **options):
        return ane_train.evaluate([model, taught / "run"], data, device="emulator", **options)[0]

    (taught / "again").mkdir()
    with runs.make_trainer(begun := base(tie_word_embeddings=False), **prepare(taught / "again")):
        expected = ane_train.evaluate(begun, CHATS, device="emulator")["loss"]
    assert scored(CHATS)["loss"] == pytest.approx(expected, abs=2e-3)
    assert (other.config.vocab_size, other.adapter, other.tokenizer_files) == (SIZE, None, PLAIN.files)
    assert "given" not in scored([{"prompt": "cat", "completion": "a"}])
    pairs = [{"prompt": conversation("cat"), "chosen": "a", "rejected": "dog cat"}]
    assert scored(pairs)["reward_margin"] == pytest.approx(0, abs=1e-5)
    (chatty := base(make_tokenizer("llama3"))).name = "chatty"
    assert "given" not in scored(CHATS, chatty)
    with pytest.raises(ane_train.Error, match="cannot score chatty: it has another tokenizer"):
        scored(None, chatty)
    with pytest.raises(ane_train.Error, match=r"cannot score other: .*no chat template"):
        ane_train.evaluate(other, CHATS, device="emulator")


@pytest.mark.parametrize("quantize", ["none", "int4"])
def test_a_base_gives_up_its_own_template_beside_the_run_that_replaced_it(shop, quantize):
    base(make_tokenizer("llama3"), hidden_size=64).save("base")
    ane_train.finetune("base", CHATS, out="run", chat_template="chatml", quantize=quantize, **QUICK)
    held_out, _ = runs.evaluation("--model", "base", "run", "--quantize", quantize)
    assert held_out["loss"] == pytest.approx(runs.report(shop.root / "run")["initial_val_loss"], abs=2e-3)
    on_chats, _ = ane_train.evaluate(["base", "run"], CHATS[:2], device="emulator", exact_match=True)
    assert on_chats["given"]["tokens"] == ["<|im_start|>", "<|im_end|>"]


def test_a_token_that_the_training_data_never_has_stops_the_run_unless_it_is_reserved(tmp_path):
    options = QUICK | prepare(tmp_path)
    with pytest.raises(ane_train.Error, match=r"never has '<a>,<b>'.*add_tokens '<a>' '<b>'.*unused-tokens"):
        ane_train.finetune(base(), CHATS, **options | {"add_tokens": ["<a>,<b>"]})
    (book := tmp_path / "book.txt").write_text("cat <place> dog " * 200)
    with pytest.raises(ane_train.Error, match=r"never has '<spare>', and such a token cannot be learnt\. To"):
        ane_train.finetune(base(), book, add_tokens=["<place>", "<spare>"], **QUICK)
    options |= {"add_tokens": [*TOKENS, "<spare>"]}
    with pytest.raises(ane_train.Error, match="never has '<spare>'"):
        ane_train.finetune(base(), CHATS, eval_data=[{"messages": conversation("a", "<spare>")}], **options)
    assert ane_train.finetune(base(), CHATS, allow="unused-tokens", **options).config.vocab_size == SIZE + 5


def test_transformers_and_mlx_lm_answer_and_stop_after_a_merged_export(taught):
    export(model := ane_train.load(taught / "run"), folder := taught / "hf")
    ours, tokenizer = Tokenizer(model.tokenizer_files), transformers.AutoTokenizer.from_pretrained(folder)
    prompt = prompt_in(tokenizer)
    assert prompt == ours.encode_prompt("cat 99")
    assert tokenizer.convert_tokens_to_ids(TOKENS) == list(range(SIZE, SIZE + 4))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    reply = theirs.generate(torch.tensor([prompt]), max_new_tokens=20)[0, len(prompt) :]
    assert tokenizer.decode(reply) == f"{REPLY}<|end|>"
    assert tokenizer.decode(reply, skip_special_tokens=True) == REPLY
    mlx_lm = pytest.importorskip("mlx_lm")
    in_mlx, tokenizer = mlx_lm.load(str(folder))
    assert prompt_in(tokenizer) == prompt
    assert mlx_lm.generate(in_mlx, tokenizer, prompt, max_tokens=20) == REPLY


def test_gguf_holds_the_tokens_their_rows_and_the_stop(taught):
    gguf = pytest.importorskip("gguf")
    export(model := ane_train.load(taught / "run"), taught / "gguf", "gguf", "fp32")
    reader = gguf.GGUFReader(next((taught / "gguf").glob("*.gguf")))
    fields = {name.removeprefix("tokenizer."): field.contents() for name, field in reader.fields.items()}
    assert fields["ggml.tokens"][SIZE:] == TOKENS
    assert fields["ggml.token_type"][SIZE:] == [*[gguf.TokenType.CONTROL] * 3, gguf.TokenType.USER_DEFINED]
    assert (fields["ggml.eot_token_id"], fields["chat_template"]) == (SIZE + 2, TEMPLATE)
    table = next(tensor.data for tensor in reader.tensors if tensor.name == "token_embd.weight")
    assert np.array_equal(table, model.plain_weight("model.embed_tokens.weight"))
    assert 'PARAMETER stop "<|end|>"' in (taught / "gguf" / "Modelfile").read_text()


@pytest.mark.slow
def test_llama_cpp_finds_the_tokens_and_stops(taught):
    export(model := ane_train.load(taught / "run"), folder := taught / "for-llama", "gguf", "fp32")
    text = "<|user|>cat <place> 9<|end|><|assistant|>"
    assert llama_ids(folder, text) == Tokenizer(model.tokenizer_files).encode(text)
    assert llama_reply(folder, "cat 99", 20) == (REPLY, "stop")


@pytest.mark.parametrize("taught", [(4, True), (4, False)], ids=["tied", "untied"], indirect=True)
def test_an_adapter_goes_to_peft_and_mlx_lm_and_comes_back(taught, monkeypatch):
    monkeypatch.chdir(taught)  # PEFT looks for the base from here.
    model = ane_train.load(taught / "run")
    export(model, folder := taught / "peft", "peft")
    model.save(taught / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(taught / "merged")
    tokens = [prompt_in(transformers.AutoTokenizer.from_pretrained(folder))]
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    np.testing.assert_allclose(reference_logits(adapted, tokens), reference_logits(merged, tokens), atol=1e-4)
    assert ane_train.generate(folder, "cat 99", device="emulator", max_tokens=20) == REPLY
    on_base = ane_train.generate(taught / "base", "cat 99", adapter=folder, device="emulator", max_tokens=20)
    assert on_base == REPLY
    export(model, taught / "mlx", "mlx")
    loaded, tokenizer = mlx_lm.load("mlx/base", adapter_path="mlx")
    assert mlx_lm.generate(loaded, tokenizer, tokens[0], max_tokens=20).replace(" ", "") == REPLY
    assert ane_train.generate(taught / "mlx", "cat 99", device="emulator", max_tokens=20) == REPLY


@pytest.mark.parametrize(
    "extra", [{}, {"lora_rank": 0}, {"quantize": "int4"}], ids=["lora", "full", "4 bits"]
)
@pytest.mark.parametrize("is_loaded", [False, True], ids=["by name", "loaded"])
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, extra, is_loaded):
    options = QUICK | prepare(tmp_path, hidden_size=64) | {"steps": 4, "eval_batches": 0} | extra
    data = write_jsonl(tmp_path / "chats.jsonl", CHATS)

    def tune(out, **more):
        source = ane_train.load(tmp_path / "base") if is_loaded else tmp_path / "base"
        return ane_train.finetune(source, data, out=tmp_path / out, **options, **more)

    whole = tune("whole")
    tune("broken", callbacks=[runs.At(2)])
    (tmp_path / "chat.jinja").unlink()
    resumed = tune("broken", resume=True)
    assert resumed.history[0]["step"] == 3
    assert resumed.tokenizer_files == whole.tokenizer_files
    assert np.array_equal(resumed.trainable().buffer, whole.trainable().buffer)


def test_a_run_with_no_checkpoint_starts_again_from_the_same_rows(tmp_path):
    options = QUICK | prepare(tmp_path) | {"data": write_jsonl(tmp_path / "chats.jsonl", CHATS)}
    whole = ane_train.finetune(tmp_path / "base", out=tmp_path / "run", **options)
    shutil.rmtree(tmp_path / "run" / "checkpoints")
    again = ane_train.finetune(tmp_path / "base", out=tmp_path / "run", resume=True, **options)
    assert np.array_equal(again.trainable().buffer, whole.trainable().buffer)


def with_unlearnt_markers():
    model = base(make_tokenizer("llama3"), tie_word_embeddings=False)
    for name in model.config.network.token_tables:
        model.parameters[name][SIZE - 4 :] = model.parameters[name][: SIZE - 4].mean(axis=0)
    return model


def test_markers_that_the_base_never_learnt_are_trained_with_no_flag(caplog):
    model, chats = with_unlearnt_markers(), [{"messages": conversation(f"cat {n}", "a")} for n in range(24)]
    with caplog.at_level("INFO", "ane_train"):
        ane_train.finetune(model, chats, **QUICK | {"steps": 40})
    assert set(model.adapter.token_ids.values()) == {(SIZE - 4, SIZE - 3, SIZE - 1)}  # not <|eom_id|>
    assert "has never learnt <|start_header_id|>, <|end_header_id|>, <|eot_id|>" in caplog.text
    with ane_train.Generator(model, device="emulator") as generator:
        assert generator.generate("cat 99", max_tokens=30) == "a"
        assert not generator.reached_max_tokens


def test_no_rows_train_for_learnt_markers_or_for_data_without_them():
    learnt = ane_train.finetune(base(make_tokenizer("llama3")), CHATS, **QUICK)
    on_text = ane_train.finetune(with_unlearnt_markers(), [{"text": "cat dog " * 9}] * 9, **QUICK)
    assert not learnt.has_trained_rows
    assert not on_text.has_trained_rows


def test_a_trainer_takes_the_tokens_when_it_is_made_or_in_fit(tmp_path):
    options = prepare(tmp_path)
    with runs.make_trainer(early := base(), lora_rank=4, steps=3, **options) as trainer:
        assert early.config.vocab_size == SIZE + 4
        trainer.fit(CHATS)
    with runs.make_trainer(late := base(), lora_rank=4, steps=3) as trainer:
        trainer.fit(CHATS, **options)
        assert np.array_equal(early.trainable().buffer, late.trainable().buffer)
        with pytest.raises(ane_train.Error, match="make a new Trainer"):
            trainer.fit(CHATS, add_tokens=["<more>"], allow="unused-tokens")


def test_spare_rows_take_new_tokens_before_the_table_grows(tmp_path):
    model = ane_train.finetune(base(vocab_size=SIZE + 8), CHATS, **QUICK | prepare(tmp_path))
    assert (model.config.vocab_size, model.adapter.added_rows) == (SIZE + 8, 0)
    assert set(model.adapter.token_ids.values()) == {tuple(range(SIZE, SIZE + 4))}


@pytest.mark.parametrize("style", ["llama3", "llama2"])
@pytest.mark.parametrize("source", ["chatml", "lender"])
def test_a_named_template_brings_its_markers_and_keeps_the_start_token(shop, style, source):
    own = make_tokenizer(style)
    base(own).save("base")
    base(make_tokenizer("qwen3")).save("lender")
    write_jsonl(shop.root / "chats.jsonl", CHATS)
    flags = f"--model base --data chats.jsonl --out run --steps 2 --sample-tokens 0 --chat-template {source}"
    assert main(["finetune", "--device", "emulator", *flags.split()]) == 0
    assert main(["export", "run", "--to", "hf"]) == 0
    theirs, ours = transformers.AutoTokenizer.from_pretrained("hf"), ane_train.load("run").tokenizer_files
    prompt = prompt_in(theirs)
    assert prompt == Tokenizer(ours).encode_prompt("cat 99")
    assert prompt[:2] == [*own.start_ids, own.vocab_size]
    assert theirs.convert_ids_to_tokens(own.vocab_size + 1) == "<|im_end|>"
    assert own.vocab_size + 1 in json.loads(ours["generation_config.json"])["eos_token_id"]
    assert ("<think>" in theirs.get_vocab()) == (source == "lender")
    assert "<think>" not in Tokenizer(ours).control_tokens
    assert "<|endoftext|>" not in theirs.get_vocab()
    if style == "llama2":
        with pytest.raises(ane_train.Error, match=r"never find <\|im_start\|>"):
            export(ane_train.load("run"), "c", "llama2c")


def test_a_model_with_no_tokenizer_gets_one_with_the_tokens(tmp_path):
    model = ane_train.finetune(runs.small_model(), CHATS, **QUICK | prepare(tmp_path) | {"lora_rank": 0})
    tokenizer = Tokenizer(model.tokenizer_files)
    assert (
        tokenizer.decode(tokenizer.encode_prompt("a"), keep_special=True) == "<|user|>a<|end|><|assistant|>"
    )
    assert tokenizer.control_tokens["<|end|>"] in tokenizer.stop_ids


@pytest.mark.parametrize(
    "options, template, message",
    [
        ({"add_tokens": ["c"]}, None, "add_tokens: 'c' is an ordinary token"),
        ({"add_tokens": ["<a> "]}, None, "cannot be a token"),
        ({"chat_template": "missing.jinja"}, None, "chat_template missing.jinja: no such file.*or chatml"),
        ({"chat_template": "base"}, None, "this model has no chat template"),
        ({"chat_template": "base/config.json"}, None, "expected a Jinja template"),
        ({"chat_template": "own.jinja"}, b"{% for m in messages %}", "own.jinja: .*template"),
        ({"chat_template": "own.jinja"}, b"messages \xff\xfe", "own.jinja: .*UTF-8"),
    ],
)
def test_bad_input_is_named_and_leaves_the_model_as_it_was(shop, options, template, message):
    (model := base()).save("base")
    if template:
        (shop.root / "own.jinja").write_bytes(template)
    with pytest.raises(ane_train.Error, match=message):
        ane_train.finetune(model, CHATS, **QUICK | options)
    assert (model.config.vocab_size, model.tokenizer_files) == (SIZE, PLAIN.files)

"""The encoders' outputs and gradients against transformers, and the checkpoints that they load."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.numpy import load_file, save_file
from support.encoders import errors_against, random_encoder
from support.models import load_reference
from support.pooled import LABELS, packed

import ane_train
from ane_train.cli.main import main
from ane_train.formats.hf.config import parse_config
from ane_train.model import ModelConfig
from ane_train.model.heads import set_head
from ane_train.model.pooling import Pooling

BATCH = packed([[9, 1, 22, 8], [5, 17]], seq_len=40)[0]
PAIRS = replace(BATCH, token_types=BATCH.tokens % 2)
BIASED = dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True)


def assert_matches(reference, model, batch, **options):
    output_error, errors = errors_against(reference, model, batch, **{"device": "emulator"} | options)
    assert output_error < 0.005
    assert {name: error for name, error in errors.items() if not error < 0.01} == {}


@pytest.mark.parametrize(
    ("kind", "settings", "options"),
    [
        ("bert", {}, {}),
        ("bert", {}, {"plan": "classic", "weights": "packed"}),
        ("bert", {"num_hidden_layers": 3}, {"recompute": "on", "dw_share": 1.0, "lanes": 2}),
        ("bert", {}, {"device": "gpu"}),
        ("roberta", {"pad_token_id": 1, "type_vocab_size": 1}, {"weights": "baked"}),
        ("xlm-roberta", {"pad_token_id": 3, "hidden_act": "gelu_new"}, {"gpu_share": 0.5}),
        ("modernbert", {}, {}),
        ("modernbert", BIASED | {"classifier_pooling": "mean"}, {"plan": "classic"}),
        ("modernbert", {"num_hidden_layers": 4}, {"device": "gpu"}),
    ],
)
def test_packed_examples_match_transformers_one_by_one(kind, settings, options, tmp_path):
    reference = random_encoder(kind, **settings)
    model = load_reference(reference, tmp_path)
    assert ModelConfig.from_json(model.config.to_json()) == model.config
    batch = PAIRS if kind == "bert" else BATCH
    assert_matches(reference, model, replace(batch, tokens=np.maximum(batch.tokens, 4)), **options)


@pytest.mark.parametrize("device", ["emulator", "gpu"])
def test_the_padding_token_has_no_position_in_roberta(device, tmp_path):
    reference = random_encoder("roberta", pad_token_id=1, num_hidden_layers=1)
    batch = replace(BATCH, tokens=np.where(np.arange(41) % 7 == 3, 1, BATCH.tokens))
    assert errors_against(reference, load_reference(reference, tmp_path), batch, device=device)[0] < 0.005


@pytest.mark.parametrize(
    ("kind", "device"), [("bert", "emulator"), ("modernbert", "emulator"), ("modernbert", "gpu")]
)
def test_long_rows_attend_both_ways_in_blocks(kind, device, tmp_path, monkeypatch):
    monkeypatch.setattr("ane_train.kernels.spec.BLOCK", 32)
    monkeypatch.setattr("ane_train.gpu.sequences.QUERY_BLOCK", 32)
    reference = random_encoder(kind, max_position_embeddings=160)
    batch = packed([[3, 110, 37], [70, 20]], seq_len=150)[0]
    assert_matches(reference, load_reference(reference, tmp_path), batch, device=device)


@pytest.mark.parametrize(
    ("kind", "options"), [("bert", {"lora_layers": 1}), ("modernbert", {"device": "gpu"})]
)
def test_lora_matches_peft(kind, options, tmp_path):
    base = random_encoder(kind)
    model = load_reference(base, tmp_path)
    adapter = model.add_adapter(4, 8, last_layers=options.get("lora_layers"))
    head = [layer.module for layer in model.config.network.head_layers] + ["head.norm"] * (kind != "bert")
    targets = list(adapter.projections(model.config))
    reference = get_peft_model(
        base, LoraConfig(r=4, lora_alpha=8, target_modules=targets, modules_to_save=head)
    )
    for name, parameter in reference.named_parameters():
        if ".lora_" in name:
            torch.nn.init.normal_(parameter, 0, 0.1, torch.Generator().manual_seed(len(name)))
            own = name.removeprefix("base_model.model.").replace(".default", "")
            adapter.parameters[own] = parameter.detach().numpy().copy()
    assert_matches(reference, model, BATCH, **options)


@pytest.mark.parametrize("kind", ["bert", "roberta", "modernbert"])
@pytest.mark.parametrize("auto", ["AutoModel", "AutoModelForMaskedLM", "AutoModelForTokenClassification"])
def test_the_encoder_under_any_other_head_loads_as_an_embedding_model(kind, auto, tmp_path):
    reference = random_encoder(kind, getattr(transformers, auto))
    model = load_reference(reference, tmp_path)
    assert model.config.pooling == Pooling("mean")
    for name, parameter in reference.base_model.named_parameters(model.config.architecture.root[:-1]):
        if not name.startswith("roberta.pooler"):
            np.testing.assert_array_equal(model.parameters[name], parameter.detach())


def test_old_names_load_and_a_classifier_starts_from_the_pretrained_pooler(tmp_path):
    reference = random_encoder("bert", transformers.AutoModelForPreTraining)
    expected = {
        name: np.array(each) for name, each in load_reference(reference, tmp_path / "new").parameters.items()
    }
    reference.save_pretrained(tmp_path)
    tensors = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace(
            "LayerNorm.bias", "LayerNorm.beta"
        ): each.copy()
        for name, each in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(
        tensors | {"bert.embeddings.position_ids": np.arange(130)[None]}, tmp_path / "model.safetensors"
    )
    model = ane_train.load(tmp_path)
    np.testing.assert_equal(model.parameters, expected)
    set_head(model, Pooling("first", "class", LABELS))
    np.testing.assert_array_equal(
        model.parameters["bert.pooler.dense.weight"], reference.bert.pooler.dense.weight.detach()
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "deberta-v2"}, "deberta-v2.* the encoders bert, roberta, xlm-roberta, modernbert"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"is_decoder": True}, "is_decoder"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"num_attention_heads": 5}, "multiple of num_attention_heads"),
        ({"model_type": "roberta", "pad_token_id": None}, "pad_token_id"),
        ({"model_type": "modernbert", "classifier_pooling": "max"}, "classifier_pooling"),
        (
            {
                "model_type": "modernbert",
                "classifier_pooling": "max",
                "architectures": ["XForSequenceClassification"],
            },
            "classifier_pooling",
        ),
    ],
)
def test_other_mathematics_is_refused(settings, cause):
    with pytest.raises(ane_train.Error, match=cause):
        parse_config(json.loads(transformers.BertConfig().to_json_string()) | settings)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_its_programs_pass_the_self_test_and_the_gpus_check(kind, ane_double, tmp_path):
    reference = random_encoder(kind)
    model = load_reference(reference, tmp_path)
    assert_matches(reference, model, BATCH, device="ane")
    with ane_train.Trainer(model, batch_size=2, seq_len=40, device="ane", accum=1) as trainer:
        trainer.step(BATCH, weights=np.ones((2, 40, 1)) * [1.0, -1.0, 0.5])
        assert trainer.checked_step == 0


def test_inspect_answers_for_an_encoder(tmp_path, capsys):
    random_encoder("roberta", pad_token_id=1).save_pretrained(tmp_path)
    assert main(["inspect", "--model", str(tmp_path), "--seq-len", "128"]) == 0
    text = capsys.readouterr().out
    assert "Every program passes" in text and "Generation" not in text
    assert main(["inspect", "--model", str(tmp_path), "--seq-len", "129"]) == 1
    assert "the 128 positions" in capsys.readouterr().err


def test_a_pickle_is_refused_and_an_encoder_writes_no_text(tmp_path):
    model = load_reference(random_encoder(), tmp_path / "whole")
    with pytest.raises(ane_train.Error, match=r"writes no text.*predict"):
        ane_train.generate(model, "Hello")
    (tmp_path / "whole/model.safetensors").rename(tmp_path / "whole/pytorch_model.bin")
    with pytest.raises(ane_train.Error, match=r"only weights are in pytorch_model\.bin"):
        ane_train.load(tmp_path / "whole")

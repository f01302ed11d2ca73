"""The pooled head's outputs and gradients, on the emulator and on the GPU's path, against PyTorch."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from support.gradients import gradients_of, relative_errors
from support.models import load_reference, random_reference
from support.pooled import LABELS, one_by_one, packed, random_classifier

import ane_train
from ane_train.model import ModelConfig
from ane_train.model.architectures.llama import Llama
from ane_train.model.heads import set_head
from ane_train.model.layers import Norm
from ane_train.model.network import Dense
from ane_train.model.pooling import Pooling
from ane_train.runtime.pooling import example_places
from ane_train.training.evaluator import Evaluator

BATCH, EXAMPLES = packed([[9, 1, 22], [5, 17]], seq_len=32)
PLACES = example_places(replace(BATCH, mask=BATCH.segments[:, :-1] != 0))
UNITS = {
    "emulator": {"device": "emulator"},
    "gpu": {"device": "gpu"},
    "both": {"device": "emulator", "gpu_share": 0.5},
}


def assert_matches(model, expected_outputs, expected_gradients, unit, **options):
    """`expected_gradients` is asked after the backward pass of `expected_outputs`."""
    directions = np.random.default_rng(1).standard_normal(expected_outputs.shape).astype(np.float32)
    (-(torch.as_tensor(directions) * expected_outputs).sum()).backward()
    weights = np.zeros((*PLACES.shape, directions.shape[1]), np.float32)
    weights[PLACES] = directions
    with ane_train.Trainer(model, batch_size=2, seq_len=32, **UNITS[unit] | options) as trainer:
        outputs = trainer.logprobs(BATCH)
        _, gradients = trainer.loss_and_grads(BATCH, weights=weights)
    expected = expected_outputs.detach().numpy()
    assert not outputs[~PLACES].any()
    assert np.linalg.norm(outputs[PLACES] - expected) < 0.005 * np.linalg.norm(expected)
    errors = relative_errors(gradients, expected_gradients())
    assert {name: error for name, error in errors.items() if not error < 0.01} == {}


@pytest.mark.parametrize(("kind", "unit"), [("llama", "emulator"), ("qwen3", "gpu"), ("gpt2", "both")])
def test_a_classifier_matches_transformers(kind, unit, tmp_path):
    reference = random_classifier(kind)
    model = load_reference(reference, tmp_path)
    assert model.config.pooling == Pooling("last", "class", LABELS)
    logits = one_by_one(lambda ids: reference(ids).logits, EXAMPLES)
    assert_matches(model, logits, lambda: gradients_of(reference), unit)


@pytest.mark.parametrize("unit", ["emulator", "gpu"])
def test_a_new_head_trains_beside_an_adapter_and_leaves_the_base_alone(unit, tmp_path):
    model = load_reference(random_reference("llama"), tmp_path)
    base, names = model.config, list(model.parameters)
    model.add_adapter(4, 8, ["q_proj", "down_proj"])
    set_head(model, Pooling("last", "class", LABELS))
    assert (model.base_config, list(model.parameters)) == (base, names)
    lora = LoraConfig(task_type="SEQ_CLS", r=4, lora_alpha=8, target_modules=["q_proj", "down_proj"])
    reference = get_peft_model(random_classifier("llama"), lora)

    def ours(name):
        return name.removeprefix("base_model.model.").replace(".default", "").replace(".modules_to_save", "")

    for name, parameter in reference.named_parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, 0, 0.1, torch.Generator().manual_seed(len(name)))
            model.adapter.parameters[ours(name)] = parameter.detach().numpy().copy()
    logits = one_by_one(lambda ids: reference(ids).logits, EXAMPLES)
    assert_matches(model, logits, lambda: {ours(n): g for n, g in gradients_of(reference).items()}, unit)

    model.save(tmp_path / "merged")
    merged, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "merged", output_loading_info=True
    )
    assert not any(report.values()) and tuple(merged.config.id2label.values()) == LABELS
    torch.testing.assert_close(
        one_by_one(lambda ids: merged(ids).logits, EXAMPLES), logits, atol=1e-4, rtol=0
    )
    model.merge_adapter()
    assert model.parameters.keys() == model.config.parameter_shapes().keys()


@pytest.mark.parametrize(("token", "unit"), [("mean", "emulator"), ("first", "emulator"), ("mean", "gpu")])
def test_an_embedding_has_unit_length(token, unit, tmp_path):
    writer = random_reference("llama", num_hidden_layers=1, tie_word_embeddings=True)
    model = load_reference(writer, tmp_path)
    set_head(model, Pooling(token, normalize=True))

    def embedded(ids):
        features = writer.model(ids).last_hidden_state
        return torch.nn.functional.normalize(features.mean(1) if token == "mean" else features[:, 0])

    expected = one_by_one(embedded, EXAMPLES)
    if token == "mean":
        assert_matches(model, expected, lambda: gradients_of(writer), unit)
    else:  # A first token attends only to itself, so some gradients are 0.
        with Evaluator(model, batch_size=2, seq_len=32, **UNITS[unit]) as evaluator:
            np.testing.assert_allclose(evaluator.logprobs(BATCH)[PLACES], expected.detach(), atol=2e-3)


@pytest.mark.parametrize("unit", ["emulator", "gpu"])
def test_dense_layers_and_the_scale_of_a_number(unit, tmp_path, monkeypatch):
    norm = Norm("head.2", 1e-5, kind="layer", has_bias=True)
    layers = (Dense("head.0", 96, 20, True, "gelu", norm), Dense("head.3", 20, 12, False, "tanh"))
    monkeypatch.setattr(Llama, "classifier_layers", lambda *_: (*layers, Dense("head.5", 12, 1)))
    writer, nn = random_reference("llama", num_hidden_layers=1, tie_word_embeddings=True), torch.nn
    model = load_reference(writer, tmp_path)
    set_head(model, Pooling("last", "number", ("price",), scale=30.0, shift=5.0))
    assert ModelConfig.from_json(model.config.to_json()) == model.config
    torch.manual_seed(0)
    writer.head = nn.Sequential(
        nn.Linear(96, 20), nn.GELU(), nn.LayerNorm(20), nn.Linear(20, 12, False), nn.Tanh(), nn.Linear(12, 1)
    )
    for name, parameter in writer.head.named_parameters("head"):
        parameter.data += 0.1 * torch.randn(parameter.shape)
        model.parameters[name] = parameter.detach().numpy().copy()
    numbers = one_by_one(
        lambda ids: 30 * writer.head(writer.model(ids).last_hidden_state[:, -1]) + 5, EXAMPLES
    )
    assert_matches(model, numbers, lambda: gradients_of(writer), unit)
    np.testing.assert_allclose(model.plain_weight("head.5.bias"), 30 * writer.head[5].bias.detach() + 5)


def test_an_example_may_not_reach_the_column_that_is_never_read(tmp_path):
    model = load_reference(random_classifier(num_hidden_layers=1), tmp_path)
    evaluator = Evaluator(model, batch_size=1, seq_len=32, device="gpu")
    with evaluator, pytest.raises(ane_train.Error, match="last column"):
        evaluator.logprobs(packed([[33]], seq_len=32)[0])


def test_the_gpu_checks_a_pooled_head_on_the_neural_engine(ane_double, tmp_path):
    model = load_reference(random_classifier(num_hidden_layers=1), tmp_path)
    with ane_train.Trainer(model, batch_size=2, seq_len=32, device="ane", accum=1) as trainer:
        trainer.step(BATCH, weights=PLACES[..., None] * np.array([1.0, -1.0, 0.5]))
        assert trainer.checked_step == 0

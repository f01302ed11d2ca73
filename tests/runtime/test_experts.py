"""Mixtures of experts train and write as in transformers and peft, on the device and on the GPU."""

import numpy as np
import pytest
import torch
from peft import PeftModel
from support.experts import (
    LARGE_GEMMA,
    MARGIN,
    MIXTURES,
    balanced_loss_and_grads,
    clear_tokens,
    margins,
    mixture,
    send_all_to,
)
from support.export_models import with_trained_adapter
from support.generation import random_ids
from support.gradients import assert_matches, random_tokens, reference_loss_and_grads, relative_errors
from support.models import load_reference, random_reference
from support.published import LARGE

import ane_train
from ane_train import formats
from ane_train.data import Batch
from ane_train.formats.hf.config import parse_config
from ane_train.model.quantized import quantize_parameters
from ane_train.runtime.expert_slots import SlotBuffers
from ane_train.runtime.routing import Routes

WITH_EXPERTS = ("all-linear", "experts")
QWEN, QWEN35, GEMMA = MIXTURES


def cases(names, quick, slow):
    marked = [*map(pytest.param, *zip(*quick, strict=True))]
    marked += [pytest.param(*each, marks=pytest.mark.slow) for each in slow if each not in quick]
    return pytest.mark.parametrize(names, marked, ids=str)


def trainer_of(model, **options):
    return ane_train.Trainer(model, **{"device": "emulator", "seq_len": 40, "batch_size": 2} | options)


def assert_close(found, expected, tolerance=0.02):
    (loss, gradients), (expected_loss, *_, expected_gradients) = found, expected
    assert loss == pytest.approx(expected_loss, abs=2e-3)
    errors = relative_errors(gradients, expected_gradients)
    assert {name: error for name, error in errors.items() if not error < tolerance} == {}


def adapted_pair(reference, folder, bits, targets):
    """Our model from a file of 16 bits, rounded further to 4, and peft's with the same values."""
    reference.to(torch.bfloat16).save_pretrained(folder / "base")
    reference = type(reference).from_pretrained(folder / "base", dtype=torch.float32)
    model = with_trained_adapter(ane_train.load(folder / "base"), rank=4, alpha=12, targets=targets)
    formats.export(model, folder / "adapter", "peft")
    if bits == 4:
        quantize_parameters(model.parameters, 4, model.config.network.never_quantized)
        for name, weight in reference.named_parameters():
            weight.data = torch.from_numpy(np.asarray(model.parameters[name], np.float32))
    return model, PeftModel.from_pretrained(reference, folder / "adapter", is_trainable=True)


FULL_TRAINING = [
    {"chip": "m4", "recompute": "on"},
    {"chip": "m1", "lanes": 2, "dw_share": 1.0},
    {"chip": "m2", "plan": "classic", "weights": "packed"},
    {"chip": "m5", "weights": "baked"},
    {"device": "gpu"},
]


@cases(
    ("kind", "options"),
    [(GEMMA, FULL_TRAINING[0]), (GEMMA, FULL_TRAINING[4]), (QWEN35, FULL_TRAINING[0])],
    [(kind, options) for kind in MIXTURES for options in FULL_TRAINING],
)
def test_every_gradient_matches_transformers(kind, options, tmp_path):
    reference = mixture(kind)
    with trainer_of(load_reference(reference, tmp_path), **options) as trainer:
        assert_matches(trainer, reference, clear_tokens(reference, 2, 40), tolerance=0.02)


LORA = [
    (16, "all-linear", {"weights": "separate"}),
    (4, "all-linear", {"recompute": "on"}),
    (4, WITH_EXPERTS, {"recompute": "on", "chip": "m4"}),
    (16, "experts", {"weights": "packed"}),
    (16, WITH_EXPERTS, {"device": "gpu"}),
    (4, WITH_EXPERTS, {"device": "gpu"}),
]


@cases(
    ("kind", "bits", "targets", "options"),
    [(QWEN, *LORA[2]), (GEMMA, *LORA[1]), (QWEN, *LORA[5])],
    [(kind, *row) for kind in MIXTURES for row in LORA],
)
def test_lora_on_a_packed_row_matches_peft(kind, bits, targets, options, tmp_path):
    model, adapted = adapted_pair(mixture(kind), tmp_path, bits, targets)
    tokens = clear_tokens(adapted, 2, 40)
    with trainer_of(model, seq_len=81, batch_size=1, **options) as trainer:
        found = trainer.loss_and_grads(tokens.reshape(1, -1), segments=np.arange(82)[None] // 41)
    assert_close(found, reference_loss_and_grads(adapted, tokens))


@cases(("kind", "bits"), [(QWEN, 4)], [(kind, bits) for kind in MIXTURES for bits in (16, 4)])
def test_no_token_is_dropped_when_all_choose_one_expert(kind, bits, tmp_path):
    top_k = {"top_k_experts": 1} if kind == GEMMA else {"num_experts_per_tok": 1}
    send_all_to(reference := mixture(kind, **top_k), 5)
    model, adapted = adapted_pair(reference, tmp_path, bits, WITH_EXPERTS)
    tokens = clear_tokens(adapted, 2, 70)
    with trainer_of(model, seq_len=70) as trainer:
        found = trainer.loss_and_grads(tokens)
        assert all((chosen == 5).all() for _, chosen in trainer.device_model.host.routing.choices.values())
    assert_close(found, reference_loss_and_grads(adapted, tokens))


def test_probabilities_that_are_not_renormalised_and_layers_with_no_experts(tmp_path):
    settings = {"norm_topk_prob": False, "num_hidden_layers": 3, "mlp_only_layers": [1]}
    reference = mixture(QWEN, moe_intermediate_size=40, hidden_size=72, **settings)
    with trainer_of(load_reference(reference, tmp_path)) as trainer:
        assert_matches(trainer, reference, clear_tokens(reference, 2, 40))


@cases(
    ("kind", "options"),
    [("gemma4_unified_text", {})],
    [(GEMMA, {"plan": "classic"}), (GEMMA, {"device": "gpu"})],
)
def test_the_large_dense_gemmas_make_keys_and_values_with_one_projection(kind, options, tmp_path):
    shape = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 20} | LARGE_GEMMA
    reference = random_reference(kind, **shape)
    with trainer_of(model := load_reference(reference, tmp_path), **options) as trainer:
        assert_matches(trainer, reference, random_tokens(320, 2, 40))
    assert "model.layers.1.self_attn.v_proj.weight" not in model.parameters


@cases(
    ("kind", "options"),
    [(QWEN, {"lanes": 2}), (QWEN, {"device": "gpu"})],
    [(QWEN35, {}), (QWEN35, {"device": "gpu"})],
)
def test_the_balancing_loss_is_that_of_transformers_and_leaves_padding_out(kind, options, tmp_path):
    reference = mixture(kind, router_aux_loss_coef=0.5)
    tokens, mask = clear_tokens(reference, 2, 40), np.arange(40) < [[40], [23]]
    expected = balanced_loss_and_grads(reference, tokens, mask)
    with trainer_of(load_reference(reference, tmp_path), **options) as trainer:
        assert_close(trainer.loss_and_grads(tokens, mask), expected)
        own_loss, _ = trainer.loss_and_grads(tokens, weights=mask / mask.sum())
        assert own_loss == pytest.approx(expected[0] - 0.5 * expected[1], abs=2e-3)
        trainer.step(tokens, mask)
        assert trainer.last.metrics["balancing"] == pytest.approx(expected[1], abs=2e-3)


@cases(("options",), [({"fold": 2, "accum": 3, "batch_size": 1},)], [({"gpu_share": 0.5, "accum": 2},)])
def test_each_step_and_each_unit_balances_its_own_rows(options, tmp_path):
    reference = mixture(QWEN, router_aux_loss_coef=0.5)
    tokens, model = clear_tokens(reference, 2, 40), load_reference(reference, tmp_path)
    rows = [balanced_loss_and_grads(reference, row[None]) for row in tokens]
    batches = [Batch(each, None) for each in np.split(tokens, options.get("fold", 1))]
    with trainer_of(model, **options) as trainer:
        losses = [trainer.step(each, ahead=batches[index + 1 :]) for index, each in enumerate(batches)]
        flat, spans = trainer.state().arrays["gradient"] / len(batches), model.trainable().spans
    mean = {name: (rows[0][2][name] + rows[1][2][name]).ravel() / 2 for name in spans}
    found = np.mean(losses), {name: flat[span] for name, span in spans.items()}
    assert_close(found, (np.mean([row[0] for row in rows]), mean))


def test_a_step_stages_each_chosen_expert_twice_and_routes_no_padding(tmp_path, monkeypatch):
    model = with_trained_adapter(load_reference(mixture(GEMMA), tmp_path))
    tokens, mask = random_tokens(320, 2, 100), np.zeros((2, 100), bool)
    mask[0, 60:90] = mask[1, 5:10] = True
    staged, stage, gradients = [], SlotBuffers.stage, {}
    monkeypatch.setattr(
        SlotBuffers, "stage", lambda *args: staged.append(args[3].ctypes.data) or stage(*args)
    )
    for recompute in ("off", "on"):
        with trainer_of(model, seq_len=100, weights="streamed", recompute=recompute, accum=3) as trainer:
            trainer.step(tokens, mask)
            staged.clear()
            before = trainer.counters.routed_tokens
            trainer.step(tokens, mask)
            assert trainer.counters.routed_tokens - before == 2 * 2 * 3 * (90 + 10)
            gradients[recompute] = trainer.state().arrays["gradient"]
        assert len(staged) == 2 * len(set(staged)) == 2 * 2 * 11 * 3
    np.testing.assert_array_equal(gradients["on"], gradients["off"])


@cases(("experts", "least"), [(128, 0.75)], [(256, 0.75)])
def test_even_routing_fills_the_slots_of_a_long_pass(experts, least):
    """The published models' routing, on a narrow model whose residual points every way alike."""
    narrow = {"hidden_size": 64, "moe_intermediate_size": 32, "head_dim": 16, "num_attention_heads": 4}
    settings = {"num_hidden_layers": 1, "vocab_size": 4096, "num_experts": experts}
    model = ane_train.Model.random(parse_config(LARGE["Qwen3-30B-A3B"] | narrow | settings))
    router = model.parameters["model.layers.0.mlp.gate.weight"]
    router /= np.linalg.norm(router, axis=1, keepdims=True)
    model.parameters["model.layers.0.self_attn.o_proj.weight"].fill(0)
    with trainer_of(model, seq_len=256, batch_size=8, lora_rank=8) as trainer:
        trainer.logprobs(random_tokens(4096, 8, 256))
        counters = trainer.counters
    assert counters.routed_tokens % (8 * 2048) == 0
    assert counters.routed_tokens / counters.slot_columns > least


@cases(("device",), [("emulator",)], [("gpu",)])
def test_a_prefix_that_replies_share_is_routed_although_it_has_no_target(device, tmp_path):
    reference = mixture(QWEN)
    tokens = clear_tokens(reference, 1, 40)
    segments = np.repeat([1, 2, 3, 0], [20, 21, 21, 3])[None]
    row = np.concatenate([tokens, tokens[:, 20:], np.zeros((1, 3), int)], axis=1)
    batch = Batch(row, segments[:, :-1] >= 2, segments, parents=(segments >= 2).astype(int))
    with trainer_of(load_reference(reference, tmp_path), seq_len=64, batch_size=1, device=device) as trainer:
        found = trainer.loss_and_grads(batch)
    assert_close(found, reference_loss_and_grads(reference, tokens, np.arange(40)[None] >= 20))


def test_an_expert_whose_results_outgrow_fp16_lowers_the_scale(tmp_path):
    reference = mixture(QWEN)
    experts = reference.model.layers[1].mlp.experts
    experts.gate_up_proj.data[4] *= 400
    experts.down_proj.data[4] *= 5
    with trainer_of(load_reference(reference, tmp_path), chip="m4") as trainer:
        tokens = clear_tokens(reference, 2, 40)
        loss, _ = trainer.loss_and_grads(tokens)
    assert loss == pytest.approx(reference_loss_and_grads(reference, tokens)[0], abs=2e-3)


@cases(
    ("shared", "routed", "chip"),
    [(1e-3, 3e-2, "m4")],
    [(3e3, 1e2, "m4"), (1e-2, 1e-1, "m1"), (1e2, 3e3, "m3")],
)
def test_results_far_from_the_size_that_their_norms_give_them(shared, routed, chip, tmp_path):
    reference = mixture(GEMMA)
    for layer in reference.model.layers:
        layer.mlp.down_proj.weight.data *= shared
        layer.experts.down_proj.data *= routed
        for norm in (layer.post_feedforward_layernorm_1, layer.post_feedforward_layernorm_2):
            norm.weight.data *= 100 if shared < 1 else 0.1
    with trainer_of(load_reference(reference, tmp_path), chip=chip) as trainer:
        assert_matches(trainer, reference, clear_tokens(reference, 2, 40))


def test_the_reference_of_preferences_has_no_adapter_on_the_experts(tmp_path):
    model = with_trained_adapter(load_reference(mixture(QWEN), tmp_path), targets="experts")
    tokens = random_tokens(320, 2, 40)
    with trainer_of(model) as trainer, trainer_of(model.without_adapter(), lora_rank=2) as base:
        without = trainer._executor.logprobs_with(Batch(tokens, None), None)
        assert (
            abs(without - base.logprobs(tokens)).mean()
            < 2e-3
            < abs(without - trainer.logprobs(tokens)).mean()
        )


@cases(
    ("kind", "options"),
    [(GEMMA, {"device": "emulator"}), (QWEN, {"device": "gpu"})],
    [(kind, {"device": device}) for kind in MIXTURES for device in ("emulator", "gpu")],
)
def test_greedy_text_is_that_of_transformers(kind, options, tmp_path):
    reference = mixture(kind, tie_word_embeddings=False)
    text = clear_tokens(reference, 1, 60)[:, :-1]
    for length in range(33, 60):  # until the reply has no near ties either
        whole = reference.generate(
            torch.as_tensor(prompt := text[:, :length]), max_new_tokens=12, min_new_tokens=12, do_sample=False
        )
        if margins(reference, whole.numpy()).min() > MARGIN / 2:
            break
    prompt = prompt[0].tolist()
    with ane_train.Generator(load_reference(reference, tmp_path), **options) as generator:
        list(generator.tokens(random_ids(9, seed=1), max_tokens=2))  # which must leave no trace
        tokens = list(generator.tokens(prompt, max_tokens=12))
    assert len(set(tokens)) > 2 and tokens == whole[0, length:].tolist()


def test_a_mac_compiles_two_programs_for_all_experts_and_the_gpu_follows_its_routes(
    ane_double, tmp_path, monkeypatch
):
    """Every token takes other experts than the GPU would choose, as a few do after a near tie."""
    reference, route = mixture(QWEN, num_hidden_layers=3), Routes.of

    def mistaken(router, columns, logits, scales, chosen=None):
        return route(
            router, columns, logits, scales, logits.argsort()[:, -5:-2] if chosen is None else chosen
        )

    monkeypatch.setattr(Routes, "of", mistaken)
    options = {"device": "ane", "plan": "fused", "weights": "separate", "lanes": 1, "tile": 2048}
    with trainer_of(
        load_reference(reference, tmp_path), dw_share=0, classifier_share=0, **options
    ) as trainer:
        trainer.step(random_tokens(320, 2, 40))
        assert trainer.checked_step == 0
        kernels = trainer.device_model.plan.kernels
        assert [name for name in kernels if "expert" in name] == ["expert_slots", "expert_slots_backward"]
        assert trainer.device_model.device.loaded_programs == len(kernels)

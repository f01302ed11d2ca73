"""Steps, updates, the loss scale, counters and state."""

import copy
import itertools
import math
import tracemalloc

import numpy as np
import pytest
import torch
from support.gradients import random_tokens, reference_loss
from support.models import load_reference, random_reference

import ane_train
from ane_train import formats, native
from ane_train.data import Batch
from ane_train.errors import CompileBudgetError, DeviceError
from ane_train.options import Options
from ane_train.runs.trainer import TrainerState
from ane_train.training.optimizers import learning_rate

BATCHES = [random_tokens(40, 1, 32, seed) for seed in range(60)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    random_reference("qwen2").save_pretrained(folder)
    return folder


def trainer_for(folder, **options):
    settings = {"seq_len": 32, "accum": 1, "lr": 2e-3, "warmup": 3, "steps": 60, "device": "emulator"}
    return ane_train.Trainer(ane_train.load(folder), **settings | options)


def weights_of(trainer):
    return trainer.model.trainable().buffer.copy()


@pytest.mark.parametrize(
    ("plan", "weights", "accum"), [("classic", "packed", 1), ("fused", "separate", 2), ("fused", "baked", 1)]
)
def test_thirty_updates_follow_torch(plan, weights, accum, folder):
    reference = random_reference("qwen2")
    trainer = trainer_for(folder, plan=plan, weights=weights, accum=accum, steps=30 * accum)
    groups = [
        {
            "params": [p for p in reference.parameters() if (p.ndim > 1) == decayed],
            "weight_decay": 0.1 * decayed,
        }
        for decayed in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-8)
    losses = []
    for step, tokens in enumerate(BATCHES[: 30 * accum], 1):
        expected = reference_loss(reference, tokens)
        (expected / accum).backward()
        losses.append(trainer.step(tokens))
        assert losses[-1] == pytest.approx(expected.item(), rel=0.01)
        if step % accum == 0:
            norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
            assert trainer.last.grad_norm == pytest.approx(norm.item(), rel=0.02)
            for group in optimizer.param_groups:
                group["lr"] = trainer.last.lr
            optimizer.step()
            optimizer.zero_grad()
    assert losses[-1] < losses[0] - 1


def test_the_rate_warms_up_and_ends_at_a_tenth():
    options = Options(lr=1.0, warmup=4, steps=15)
    rates = [learning_rate(options, step) for step in (1, 4, 5, 10, 15, 99)]
    assert rates == pytest.approx([0.25, 1, 1, 0.55, 0.1, 0.1])
    assert learning_rate(Options(lr=1.0, warmup=0, steps=1), 1) == 1
    assert learning_rate(Options(lr=1.0, warmup=100, steps=5), 5) == pytest.approx(0.05)


def test_accumulated_steps_equal_one_batch_whatever_the_masks(folder):
    masks = [np.arange(32)[None] < 5, np.arange(32)[None] < 30]
    apart, together = trainer_for(folder, accum=2), trainer_for(folder, batch_size=2)
    for tokens, mask in zip(BATCHES, masks, strict=False):
        apart.step(tokens, mask)
    together.step(np.concatenate(BATCHES[:2]), np.concatenate(masks))
    ours, theirs = (each.state().arrays["first_moment"] for each in (apart, together))
    assert np.linalg.norm(ours - theirs) < 0.005 * np.linalg.norm(theirs)


def test_a_last_shorter_group_still_updates(folder):
    trainer = trainer_for(folder, accum=3, steps=4)
    updated = [(trainer.step(tokens), trainer.last.updated)[1] for tokens in BATCHES[:4]]
    assert updated == [False, False, True, True]


@pytest.mark.parametrize("chip", ["m1", "m3", "m4"])
def test_an_overflow_skips_the_update_lowers_the_scale_and_spares_the_moments(chip, folder):
    trainer = trainer_for(folder, chip=chip)
    trainer.step(BATCHES[0])
    state = copy.deepcopy(trainer.state())
    scales = state.values["levels"]["loss_scales"]
    scales["values"] = [value * 256 for value in scales["values"]]
    trainer.restore(state)
    before = weights_of(trainer)

    trainer.step(BATCHES[1])
    assert trainer.last.skipped and trainer.skipped_updates == 1
    assert trainer.last.loss_scale < min(scales["values"][:-1])
    assert np.array_equal(weights_of(trainer), before)
    assert all(np.array_equal(trainer.state().arrays[name], state.arrays[name]) for name in state.arrays)
    for tokens in BATCHES[2:8]:
        trainer.step(tokens)
    assert trainer.last.updated


@pytest.mark.parametrize("options", [{}, {"lora_rank": 4}, {"dw_share": 0.5, "weights": "baked"}])
def test_restored_state_goes_on_bit_for_bit(options, folder):
    whole, first, second = (trainer_for(folder, accum=3, **options) for _ in range(3))
    expected = [whole.step(tokens) for tokens in BATCHES[:14]]
    losses = [first.step(tokens) for tokens in BATCHES[:7]]
    second.step(BATCHES[-1])  # what it staged and accumulated must not linger
    second.model.trainable().buffer[:] = weights_of(first)
    second.model.revision += 1
    second.restore(first.state())
    losses += [second.step(tokens) for tokens in BATCHES[7:14]]
    assert losses == expected
    assert np.array_equal(weights_of(second), weights_of(whole))


def test_state_of_another_model_is_refused(folder):
    trainer = trainer_for(folder)
    state = trainer.state()
    with pytest.raises(ane_train.Error, match="does not fit"):
        trainer.restore(TrainerState({name: array[1:] for name, array in state.arrays.items()}, state.values))


def test_measuring_between_steps_changes_nothing(folder):
    plain, measured = trainer_for(folder, accum=2), trainer_for(folder, accum=2)
    for tokens in BATCHES[:6]:
        assert measured.step(tokens) == plain.step(tokens)
        measured.evaluate(BATCHES[-1])
        measured.loss_and_grads(BATCHES[-2], np.arange(32)[None] == 7)
    assert np.array_equal(weights_of(measured), weights_of(plain))


def test_two_lanes_share_programs_and_weights_and_train_as_one_does(folder):
    one, two = (trainer_for(folder, batch_size=2, lanes=lanes, classifier_share=0.5) for lanes in (1, 2))
    for seed in range(8):
        tokens = random_tokens(40, 2, 32, seed)
        assert two.step(tokens) == pytest.approx(one.step(tokens), abs=1e-3)
    assert (two.counters.compiles, two.counters.weight_bytes) == (
        one.counters.compiles,
        one.counters.weight_bytes,
    )


def test_a_second_trainer_sees_the_first_ones_updates(folder):
    first = trainer_for(folder)
    second = ane_train.Trainer(first.model, seq_len=32, device="emulator", weights="packed")
    before = second.evaluate(BATCHES[0])[0]
    for _ in range(3):
        first.step(BATCHES[0])
    assert second.evaluate(BATCHES[0])[0] == pytest.approx(first.evaluate(BATCHES[0])[0], rel=1e-3)
    assert second.evaluate(BATCHES[0])[0] < before - 1


def test_lora_leaves_the_base_alone_and_stages_it_once(folder):
    trainer = trainer_for(folder, lora_rank=4)
    base = copy.deepcopy(trainer.model.parameters)
    first = trainer.step(BATCHES[0])
    staged = trainer.counters.weight_bytes
    assert [trainer.step(BATCHES[0]) for _ in range(10)][-1] < first - 0.1
    assert trainer.counters.weight_bytes - staged == 10 * 2 * weights_of(trainer).size
    assert all(np.array_equal(trainer.model.parameters[name], array) for name, array in base.items())


@pytest.mark.parametrize(("plan", "programs"), [("classic", 10), ("fused", 6)])
@pytest.mark.parametrize("weights", ["packed", "separate"])
@pytest.mark.parametrize("rows", [1, 4])
def test_programs_compile_once_and_a_batch_adds_no_dispatch(plan, programs, weights, rows, folder):
    trainer = trainer_for(folder, plan=plan, weights=weights, batch_size=rows)
    tokens = random_tokens(320, rows, 32)
    trainer.step(tokens)
    before = trainer.counters.dispatches
    trainer.step(tokens)
    assert trainer.counters.dispatches - before == programs * 2
    trainer.evaluate(tokens)
    assert trainer.counters.compiles == programs


def test_staged_bytes_are_what_the_host_needs_and_no_more(folder):
    trainer = trainer_for(folder)
    trainer.step(BATCHES[0])
    before = trainer.counters.staged_bytes
    trainer.step(BATCHES[1])
    width, ffn, queries, keys = 96, 160, 192, 64
    channels = 8 * width + 3 * ffn + 2 * queries + 2 * keys
    channels += ffn + queries  # scanned for their peaks
    assert trainer.counters.staged_bytes - before == 2 * channels * 32 * 2


def test_a_step_allocates_no_array(folder):
    trainer = trainer_for(folder, seq_len=256)
    tokens = random_tokens(320, 1, 256)
    trainer.step(tokens)
    tracemalloc.start()
    trainer.step(tokens)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 96 * 256 * 2 / 2  # half of the smallest activation


def test_baked_programs_are_replaced_and_the_budget_is_kept(folder):
    trainer = trainer_for(folder, weights="baked", compile_budget=40)
    trainer.step(BATCHES[0])
    loaded = trainer.device.loaded_programs
    with pytest.raises(CompileBudgetError, match="of its 40 compiles"):
        for tokens in BATCHES:
            done = trainer.steps_done
            trainer.step(tokens)
            assert trainer.device.loaded_programs == loaded
    assert trainer.steps_done == done > 1
    assert trainer.counters.compiles <= 40
    with pytest.raises(ane_train.Error, match="--compile-budget 3 is too small"):
        trainer_for(folder, weights="baked", compile_budget=3).step(BATCHES[0])


def test_a_deep_baked_model_groups_its_layers(tmp_path):
    reference = random_reference(num_hidden_layers=29, hidden_size=48, intermediate_size=32, head_dim=8)
    trainer = ane_train.Trainer(
        load_reference(reference, tmp_path), seq_len=32, device="emulator", weights="baked"
    )
    loss = trainer.step(BATCHES[0])
    assert loss == pytest.approx(reference_loss(reference, BATCHES[0]).item(), abs=2e-3)
    assert trainer.device.loaded_programs <= 64


class Failing:
    """A request that fails a number of times."""

    def __init__(self, request, times):
        self.request, self.times = request, times

    def start(self):
        if self.times <= 0:
            self.request.start()

    def wait(self):
        return self.run() if self.times > 0 else self.request.wait()

    def run(self):
        self.times -= 1
        if self.times >= 0:
            raise DeviceError("the device failed")
        self.request.run()


def break_kernel(trainer, name, times):
    call = next(
        c for c in trainer._executor.pipeline.programs._calls if (c.kernel.name, c.layer) == (name, 0)
    )
    call.request = Failing(call.request, times)


def test_one_fault_is_retried_with_the_same_result(folder, caplog):
    plain, faulty = trainer_for(folder), trainer_for(folder)
    expected = [plain.step(tokens) for tokens in BATCHES[:3]]
    losses = [faulty.step(BATCHES[0])]
    break_kernel(faulty, "attention_backward_1", times=1)
    losses += [faulty.step(tokens) for tokens in BATCHES[1:3]]
    assert "trying once more" in caplog.text
    assert losses == expected


def test_a_lasting_fault_goes_back_to_the_last_update(folder):
    plain, faulty = trainer_for(folder, accum=2), trainer_for(folder, accum=2)
    expected = [plain.step(tokens) for tokens in BATCHES[:6]]
    for tokens in BATCHES[:3]:
        faulty.step(tokens)
    before = weights_of(faulty)
    break_kernel(faulty, "qkv_backward", times=2)
    with pytest.raises(DeviceError):
        faulty.step(BATCHES[3])
    assert faulty.steps_done == 2
    assert np.array_equal(weights_of(faulty), before)
    assert [faulty.step(tokens) for tokens in BATCHES[2:6]] == expected[2:]


def test_weights_that_have_diverged_are_an_error(folder):
    trainer = trainer_for(folder)
    for name, array in trainer.model.parameters.items():
        array *= 1000 if "mlp" in name else 1
    with pytest.raises(ane_train.Error, match="activations of layer 0 overflow"):
        trainer.step(BATCHES[0])


@pytest.mark.parametrize(
    ("tokens", "mask", "message"),
    [
        (np.zeros((1, 32), int), None, r"shape \[batch_size, seq_len \+ 1\] = \[1, 33\], not \[1, 32\]"),
        (np.zeros((1, 33)), None, "must be integers"),
        ([[1, 2], [3]], None, "not a rectangular array"),
        (np.where(np.arange(33) == 7, 320, 0)[None], None, "token 320 in row 0 at position 7"),
        (np.full((1, 33), -1), None, "token -1"),
        (BATCHES[0], np.ones((1, 33), bool), "mask must have shape"),
        (BATCHES[0], np.full((1, 32), 0.5), "booleans"),
        (BATCHES[0], np.zeros((1, 32), bool), "no target"),
    ],
)
def test_a_bad_batch_is_refused_before_anything_compiles(tokens, mask, message, folder):
    trainer = trainer_for(folder)
    with pytest.raises(ane_train.Error, match=message):
        trainer.step(tokens, mask)
    assert trainer.counters.compiles == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int8"}, "frozen weights"),
        ({"quantize": "int8", "lora_rank": 2, "weights": "packed"}, "excludes --weights packed"),
        ({"batch_size": 1024, "chip": "m1"}, "does not fit m1.*smaller --batch-size"),
        ({"lanes": 2}, "--batch-size 1 does not allow"),
        ({"lanes": 2, "batch_size": 2, "weights": "packed"}, "--weights separate, streamed or baked"),
        ({"compact_vocab": True}, "go together"),
        ({"seqlen": 3}, "did you mean seq_len"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message, folder):
    with pytest.raises(ane_train.Error, match=message):
        trainer_for(folder, **options)


def test_a_presets_first_loss_is_near_a_uniform_guess():
    model = ane_train.load("tiny")
    vocabulary = model.config.vocab_size
    loss = ane_train.Trainer(model, device="emulator").step(random_tokens(vocabulary, 1, 256))
    assert loss == pytest.approx(math.log(vocabulary), abs=0.2)


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}])
def test_an_array_put_in_a_tensors_place_is_used_and_trained(options, folder):
    replaced, in_place = trainer_for(folder, **options), trainer_for(folder, **options)
    for trainer in (replaced, in_place):
        trainer.step(BATCHES[0])
        tensors = (trainer.model.adapter or trainer.model).parameters
        name = next(name for name in tensors if "up_proj" in name)
        if trainer is replaced:
            tensors[name] = tensors[name] * 3
        else:
            tensors[name] *= 3
            trainer.model.revision += 1
    assert [replaced.step(t) for t in BATCHES[1:4]] == [in_place.step(t) for t in BATCHES[1:4]]
    np.testing.assert_array_equal(weights_of(replaced), weights_of(in_place))


def test_an_interrupted_update_leaves_no_gradient_and_no_stale_copy(folder, monkeypatch):
    trainer, adamw, calls = trainer_for(folder, weights="baked", accum=2), native.adamw, itertools.count()
    trainer.step(BATCHES[0])

    def interrupted(*arguments):
        adamw(*arguments)
        if next(calls) == 8:
            raise KeyboardInterrupt

    monkeypatch.setattr(native, "adamw", interrupted)
    with pytest.raises(KeyboardInterrupt):
        trainer.step(BATCHES[1])
    fresh = ane_train.Trainer(trainer.model, trainer.options)
    assert trainer.step(BATCHES[2]) == pytest.approx(fresh.step(BATCHES[2]), abs=1e-4)
    found, expected = (each.state().arrays["gradient"] for each in (trainer, fresh))
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)


def test_an_update_that_leaves_the_devices_range_gives_advice(folder):
    with pytest.raises(ane_train.Error, match=r"diverged at step 1: .* holds a value .* lower --lr"):
        trainer_for(folder, weights="packed", lr=1e5).step(BATCHES[0])


def test_the_adapter_keyword_starts_from_that_adapter(folder, tmp_path):
    first = trainer_for(folder, lora_rank=2, lora_alpha=7)
    first.step(BATCHES[0])
    formats.export(first.model, tmp_path / "adapter", "peft")
    second = trainer_for(folder, adapter=tmp_path / "adapter")
    assert (second.options.lora_rank, second.options.lora_alpha) == (2, 7)
    np.testing.assert_equal(second.model.adapter.parameters, first.model.adapter.parameters)
    with pytest.raises(ane_train.Error, match="has an adapter already"):
        ane_train.Trainer(first.model, adapter=tmp_path / "adapter")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"scratch": True}, "when the model is loaded"),
        ({"lora_alpha": 4}, "no effect without --lora-rank"),
        ({"lora_targets": ["q_proj"]}, "no effect without --lora-rank"),
        ({"options": {"seq_len": 8}}, "as keywords"),
        ({"seq_len": 10**6}, "--seq-len must be a whole number from 1 to 65,536"),
        *(
            ({"compact_vocab": True, "vocabulary": ids}, "must list token ids")
            for ids in ([], [-1, 3], [1, 10**6], [1.5])
        ),
    ],
)
def test_no_keyword_is_ignored_or_crashes(keywords, message, folder):
    with pytest.raises(ane_train.Error, match=message):
        trainer_for(folder, **keywords)


@pytest.mark.parametrize("options", [{}, {"chip": "m1", "dw_share": 1, "classifier_share": 1}])
def test_a_rare_hard_batch_among_learnt_ones_is_not_skipped(options, folder):
    trainer = trainer_for(folder, seq_len=8, lr=5e-3, steps=2000, **options)
    easy, hard = (tokens[:, :9] for tokens in BATCHES[:2])
    losses = [trainer.step(easy) for _ in range(200)]
    assert losses[-1] < 0.01 and trainer.step(hard) > 3
    assert trainer.skipped_updates == 0


def test_a_frozen_classifier_is_staged_once():
    tokens = np.random.default_rng(0).integers(0, 2048, (1, 33))
    options = {"seq_len": 32, "accum": 1, "lora_rank": 2, "device": "emulator", "classifier_share": 1.0}
    with ane_train.Trainer(model := ane_train.load("tiny"), **options) as trainer:
        trainer.step(tokens)
        before = trainer.counters.weight_bytes
        loss = trainer.step(tokens)
        assert trainer.counters.weight_bytes - before == 2 * model.trainable().buffer.size
        model.parameters[model.config.classifier_name][...] = 0
        model.revision += 1
        assert loss != trainer.step(tokens) == pytest.approx(np.log(2048), abs=1e-4)


@pytest.fixture
def late_queue():
    """A queue that does nothing until somebody waits, which is as late as a real one can be."""

    class Late:
        def __init__(self):
            self.products, self.done = [], 0
            Late.newest = self

        def submit(self, *product):
            self.products.append(product)
            return len(self.products)

        def wait(self, ticket):
            for product in self.products[self.done : ticket]:
                native.gemm(*product)
            self.done = max(self.done, ticket)

        def wait_all(self):
            self.wait(len(self.products))

    return Late


@pytest.mark.parametrize("recompute", ["off", "on"])
def test_ranks_sum_a_layer_only_once_its_gradient_is_whole(recompute, late_queue, monkeypatch, tmp_path):
    """Layers of two kinds do not take turns in the same arrays."""
    monkeypatch.setattr(native, "GemmQueue", late_queue)
    types = ["linear_attention", "linear_attention", "full_attention", "linear_attention"]
    model = load_reference(random_reference("qwen3_5_text", num_hidden_layers=4, layer_types=types), tmp_path)
    with ane_train.Trainer(model, seq_len=32, recompute=recompute, dw_share=0, device="emulator") as trainer:
        gradients, summed = trainer._gradients.arrays, {}

        def layer_done(layer):
            summed.update({name: each.copy() for name, each in gradients.items() if f".{layer}." in name})

        trainer._executor.backward(Batch(BATCHES[0], None), lambda _: np.ones((1, 32)), layer_done)
        assert "model.layers.2.self_attn.q_proj.weight" in summed
        assert [name for name, each in summed.items() if (each != gradients[name]).any()] == []


def test_products_that_run_on_into_the_next_step_change_no_bit(late_queue, monkeypatch):
    def train():
        batches = np.random.default_rng(0).integers(0, 2048, (5, 2, 33))
        options = {"seq_len": 32, "batch_size": 2, "lanes": 2, "accum": 3, "device": "emulator"}
        with ane_train.Trainer(ane_train.load("tiny"), **options) as trainer:
            losses = [trainer.step(tokens) for tokens in batches]
            if native.GemmQueue is late_queue:
                assert late_queue.newest.done < len(late_queue.newest.products)
            return losses, trainer.state().arrays["gradient"].tobytes()

    expected = train()
    monkeypatch.setattr(native, "GemmQueue", late_queue)
    assert train() == expected

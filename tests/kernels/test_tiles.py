"""Wide products are cut into tiles, and give the same gradients."""

import numpy as np
import pytest
from support.gradients import assert_matches, random_tokens, relative_errors
from support.models import UNALIGNED, load_reference, random_reference
from support.shapes import LLAMA_8B

import ane_train
from ane_train import Error, mil
from ane_train.kernels import Plan, Spec
from ane_train.kernels.tiles import pieces, summed_over_tokens
from ane_train.mil.cost import work_of
from ane_train.options import TILES, Options

SHARED = {"dw_share": 1.0, "classifier_share": 1.0}


def modules(config, **options):
    sources = [kernel.source() for kernel in Plan(Spec.of(config, Options(**options))).all_kernels()]
    return [(mil.parse(source.text), source.blobs) for source in sources]


def depths(module):
    function = module.functions["main"]
    matmuls = [op for op in function.ops if op.kind == "matmul"]
    return [function.types[op.inputs[0]].shape[-2 if op.params["transpose_x"] else -1] for op in matmuls]


@pytest.mark.parametrize("tile", [32, 96, *TILES])
def test_pieces_cover_an_axis_in_aligned_parts_that_are_not_too_long(tile):
    for size in np.random.default_rng(tile).integers(1, 30000, 200):
        spans = pieces(int(size), tile)
        assert [span.start for span in spans] == [0, *(span.stop for span in spans[:-1])]
        assert spans[-1].stop == size
        assert all(span.start % 32 == 0 and 0 < span.stop - span.start <= 1.25 * tile for span in spans)


@pytest.mark.parametrize(
    "options",
    [
        {"lora_rank": 8, "seq_len": 1024, **SHARED},
        {"lora_rank": 8, "seq_len": 8192},
        {"batch_size": 10, "seq_len": 512, **SHARED},
    ],
    ids=str,
)
def test_llama_8b_has_no_deep_sum_and_no_weight_in_the_notch(options):
    for module, blobs in modules(LLAMA_8B, **options):
        assert max(depths(module)) <= 2560
        assert not any(product.is_in_notch for product in work_of(module.functions["main"]).products)
        assert [mil.violations(module, blobs, mil.chip(name)) for name in ("m1", "m4")] == [[], []]


def test_the_fallback_cuts_nothing():
    assert max(max(depths(module)) for module, _ in modules(LLAMA_8B, lora_rank=8, avoid=["tiles"])) == 14336


@pytest.mark.parametrize(
    ("chip", "options"),
    [
        *((chip, SHARED) for chip in mil.CHIPS),
        ("m1", {"weights": "packed"}),
        ("m3", {"weights": "packed", "avoid": ["weight-left", "weight-transposed"], **SHARED}),
        ("m4", {"avoid": ["weight-left", "weight-transposed"]}),
        ("m4", {"weights": "baked"}),
    ],
    ids=str,
)
def test_gradients_match_transformers(chip, options, tmp_path):
    reference = random_reference("qwen2", **UNALIGNED)
    shape = {"batch_size": 2, "seq_len": 70, "tile": 32, "device": "emulator", "chip": chip}
    with ane_train.Trainer(load_reference(reference, tmp_path), **shape, **options) as trainer:
        assert_matches(
            trainer, reference, random_tokens(301, 2, 70), tolerance=0.01 if chip == "m4" else 0.03
        )


def test_int8_tiles_keep_the_codes_and_scales_of_whole_rows():
    def gradients(tile):
        model = ane_train.load("tiny")
        model.add_adapter(4)
        for tensor in model.adapter.parameters.values():
            tensor[...] = np.random.default_rng(0).normal(0, 0.05, tensor.shape)
        with ane_train.Trainer(
            model, quantize="int8", weights="baked", seq_len=32, tile=tile, device="emulator"
        ) as trainer:
            return trainer.loss_and_grads(random_tokens(2048, 1, 32))[1]

    assert 0 < max(relative_errors(gradients(64), gradients(2048)).values()) < 0.01


def test_a_sum_over_tokens_keeps_values_that_m1_would_clip_in_a_slice():
    graph, random = mil.Graph(), np.random.default_rng(0)
    left, right = (graph.input(name, (1, 32, 1, 160)) for name in "ab")
    graph.output("y", summed_over_tokens(graph, left, right, 64))
    a, b = (random.normal(0, size, left.shape).astype(np.float16) for size in (5000, 0.01))
    source = mil.build(graph)
    found = ane_train.compile(source.text, device="emulator", chip="m1")(a=a, b=b)["y"]
    expected = a[0, :, 0].astype(np.float32) @ b[0, :, 0].astype(np.float32).T
    assert np.linalg.norm(found[0, :, 0] - expected) < 0.002 * np.linalg.norm(expected)


@pytest.mark.parametrize("tile", [0, 100, 4096, 1.5])
def test_a_tile_that_would_be_unaligned_or_too_deep_is_refused(tile):
    with pytest.raises(Error, match="tile must be"):
        Options(tile=tile)

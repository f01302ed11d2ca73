"""Every probe, as the points that it measures.

Others have published these figures, in the repositories on github.com that are named:

- peak: 18.6 TFLOPS on M4, and 35.1 in int8 (maderix/ANE).
- sram: 4.2 TFLOPS on M4 Pro with 24.5 MB of weights, and 2.0 with 32 MB (colonelpanichacks/neural-engine).
- matmul: 3.8 TFLOPS on one M3 Ultra die, and 5.5 baked (loading-awesome/MiniMax-H3-Swift).
- tiles: 10 to 11 TFLOPS on M4 Pro, about five times the rate of a whole product (tgo-app-dev/vpipe).
- dispatch: about 0.2 ms on M1 (sbryngelson/ane-guide).
- in-flight: up to 1.3 times the rate of one program, on M4 Pro (colonelpanichacks/neural-engine).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from ane_train.device import Device
from ane_train.device.ane import QOS_CLASSES
from ane_train.probes.isolation import Measure, parts_of
from ane_train.probes.timing import Row, time_workload
from ane_train.probes.workloads import WIDTH, Workload, chain, convolution, matmul, tiled
from probes import overheads
from probes.sizes import Sizes
from probes.training import train

MEGABYTE = 1 << 20
UNITS = {"tflops": "TFLOPS", "ms": "ms", "evaluations_per_s": "evaluations/s", "tokens_per_s": "tokens/s"}


@dataclass(frozen=True)
class Point:
    series: str
    x: float | None
    """None in a probe that has one point in each series."""
    measure: Callable[..., Row] = field(repr=False)
    """Takes a device and `sizes`."""

    def row(self, outcome: Row) -> Row:
        return {"series": self.series, "x": self.x} | outcome

    def at(self, sizes: Sizes) -> Measure:
        return partial(self.measure, sizes=sizes)

    def run(self, device: Device, sizes: Sizes) -> Row:
        """A row with figures, or with only the reason why there are none."""
        (outcome,) = parts_of(self.at(sizes), device)
        return self.row(outcome)


@dataclass(frozen=True)
class Probe:
    title: str
    points: Callable[[Sizes], Iterator[Point]]
    figure: str
    """The key of a row that tables and plots show; one of UNITS."""
    x_label: str = ""
    emulator_note: str = ""
    process_per_point: bool = False


def _timed(build: Callable[..., Workload], *arguments: object) -> Callable[..., Row]:
    return partial(_time, build=partial(build, *arguments))


def _time(device: Device, sizes: Sizes, build: Callable[[], Workload]) -> Row:
    return time_workload(device, build(), sizes.seconds)


def _peak(sizes: Sizes) -> Iterator[Point]:
    kinds = {"fp16": (False, False), "int8 weights": (True, False), "int8 throughout": (True, True)}
    for series, int8 in kinds.items():
        for depth in sizes.chain_depths:
            yield Point(series, depth, _timed(chain, sizes.chain_channels, sizes.chain_tokens, depth, *int8))


def _working_set(sizes: Sizes) -> Iterator[Point]:
    shapes = [("square", n, n) for n in sizes.square_sweep]
    shapes += [(f"{WIDTH} tokens", n, WIDTH) for n in sizes.weight_sweep]
    for series, channels, tokens in shapes:
        values = channels * channels + 2 * channels * tokens
        yield Point(series, 2 * values / MEGABYTE, _timed(convolution, channels, tokens))


def _matmul(sizes: Sizes) -> Iterator[Point]:
    for series, build in (("matmul, weight as input", matmul), ("convolution, weight baked", convolution)):
        for n in sizes.matmuls:
            yield Point(series, n, _timed(build, n, n))


def _tiles(sizes: Sizes) -> Iterator[Point]:
    for tile in (0, *sizes.tiles):
        for on_right in (False, True):
            series = (
                f"{f'tiles of {tile}' if tile else 'uncut'}, weight on the {'right' if on_right else 'left'}"
            )
            for tokens in sizes.tile_tokens:
                yield Point(series, tokens, _timed(tiled, sizes.tiled_channels, tokens, tile, on_right))


def _dispatch(sizes: Sizes) -> Iterator[Point]:
    for way in ("blocking", "queued", "after idling"):
        yield Point(way, None, partial(overheads.dispatch, way=way))


def _compile(sizes: Sizes) -> Iterator[Point]:
    for series, cached in (("cold", False), ("cached", True)):
        for n in sizes.kernel_channels:
            yield Point(
                series, 2 * n * n / MEGABYTE, partial(overheads.compile_time, channels=n, cached=cached)
            )


def _ports(sizes: Sizes) -> Iterator[Point]:
    for dtype in ("fp16", "fp32"):
        for n in sizes.kernel_channels:
            yield Point(dtype, n, _timed(convolution, n, sizes.kernel_tokens, dtype))


def _qos(sizes: Sizes) -> Iterator[Point]:
    for name in QOS_CLASSES:
        yield Point(name, None, partial(overheads.quality_of_service, name=name))


def _in_flight(sizes: Sizes) -> Iterator[Point]:
    for series, threaded in (("a thread each", True), ("one queue", False)):
        for count in sizes.in_flight:
            yield Point(series, count, partial(overheads.in_flight, count=count, threaded=threaded))


def _training(sizes: Sizes) -> Iterator[Point]:
    for weights in ("baked", "packed", "separate"):
        yield Point(weights, None, partial(train, weights=weights))


PROBES = {
    "peak": Probe("Peak rate of chained convolutions", _peak, "tflops", "layers"),
    "sram": Probe(
        "Working-set sweep",
        _working_set,
        "tflops",
        "MB of weights and ports",
        emulator_note="the emulator has no SRAM, only this CPU's caches",
    ),
    "matmul": Probe("Matmul against convolution", _matmul, "tflops", "N, of N x N x N"),
    "tiles": Probe("Tiles, tokens and the side of the weight", _tiles, "tflops", "tokens"),
    "dispatch": Probe("Dispatch latency", _dispatch, "ms"),
    "compile": Probe(
        "Compile and load",
        _compile,
        "ms",
        "MB of weights",
        emulator_note="the emulator has no compile cache, so both series compile",
    ),
    "io": Probe("fp16 against fp32 ports", _ports, "ms", "channels"),
    "qos": Probe(
        "Quality of service",
        _qos,
        "ms",
        emulator_note="the emulator has no quality of service, so each class runs alike",
    ),
    "in-flight": Probe(
        "Requests in flight",
        _in_flight,
        "evaluations_per_s",
        "requests",
        emulator_note="the emulator evaluates one request at a time",
    ),
    "training": Probe("Baked against dynamic training", _training, "tokens_per_s", process_per_point=True),
}

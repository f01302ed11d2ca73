"""Estimates the memory of a run before anything is allocated, saves what it must, or refuses the run."""

from __future__ import annotations

import logging
import math
import os
import re
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

from ane_train import formats
from ane_train.autotune import disk
from ane_train.autotune.dry_run import DryRun, adapter_shapes
from ane_train.autotune.gpu_memory import LOGIT_COPIES, gpu_bytes
from ane_train.autotune.split import Split, is_on_gpu
from ane_train.autotune.teacher_options import WIDE_PASS, most_teacher_rows, teacher_options
from ane_train.device import Surface
from ane_train.formats.hf.quantized_config import Quantization, Storage
from ane_train.gpu.limits import MOST_LOGITS
from ane_train.kernels import Spec
from ane_train.kernels.choices import check_combination, is_auto, with_defaults
from ane_train.kernels.lm_head import LmHeadPlan
from ane_train.model import Model, ModelConfig
from ane_train.model.quantized import BITS_OF, GROUP_SIZE, is_quantizable
from ane_train.options import Options
from ane_train.parallel.ranks import Ranks
from ane_train.runtime.surfaces import is_streamed
from ane_train.support.errors import Error
from ane_train.support.shell import run_tool

logger = logging.getLogger("ane_train")

INTERPRETER = 150_000_000
"""Python, its libraries and a tokenizer."""
LIVE_RESULTS = 4
"""How many intermediates as large as a kernel's largest the device is taken to hold at once."""
OWN_SHARE = 0.8
"""A run's share of a machine's memory. The system needs the rest, so `auto` begins to save from here on."""
KEEPING_SHARE = 0.75
"""Narrower passes cannot hide the disk either, so they keep layers in up to this share of their memory."""

LIMIT_VARIABLE = "ANE_TRAIN_MEMORY_GB"
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
LINUX_MEMORY = Path("/proc/meminfo")

_warned: set[int] = set()


@dataclass(frozen=True)
class MemoryEstimate:
    options: Options
    parts: dict[str, int]
    available: int
    is_floor: bool = False
    """Whether it leaves out what only a dry run can count."""
    weight_sets: int = 1
    kept_layers: int = 0

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        return self.total <= self.available

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {size / 1e9:,.1f}" for name, size in self.parts.items() if size >= 5e7)
        need = f"{'over' if self.is_floor else 'about'} {self.total / 1e9:,.1f} GB"
        return f"{need} of {self.available / 1e9:,.1f} GB ({parts})"


@dataclass(frozen=True)
class Budget:
    """What one model needs: to train, to evaluate with no `backward`, or to generate with a `cache`."""

    config: ModelConfig
    storage: Storage
    backward: bool = True
    cache: int = 0
    trains_rows: bool = False

    @classmethod
    def of(cls, model: Model, backward: bool = True, cache: int = 0) -> Budget:
        bits = model.adapter.base_bits if model.adapter else None
        storage = replace(Storage.of(model.parameters), rounded_to=bits)
        return cls(model.config, storage, backward, cache, model.has_trained_rows)

    def estimate(self, options: Options) -> MemoryEstimate:
        """Estimates the peak of memory, mapped weights included, from what a dry run allocates."""
        floor = self._floor(options)
        if is_on_gpu(options):
            return replace(floor, is_floor=False)
        if floor.parts["activations"] > floor.available:
            return floor  # So large a batch would take long even to count.
        spec = self._spec(options)
        device, activations, second_set = _allocations(
            replace(spec, quantize="none") if spec.streams else spec
        )
        parts = self._with_teacher(floor.parts | {"device": device, "activations": activations}, options)
        if spec.tokens * spec.lanes >= WIDE_PASS:
            return MemoryEstimate(options, parts, floor.available)
        # These change no result, so they take only what every other choice has left.
        sets = 2 if second_set and sum(parts.values()) + second_set <= own_memory() else 1
        parts["device"] += (sets - 1) * second_set
        kept, storage = 0, self._in_use(options.quantize)
        if spec.offloads and storage.is_mapped:
            room = KEEPING_SHARE * own_memory() - sum(parts.values())
            kept, extra = disk.layers_to_keep(spec, storage.nbytes, room)
            parts["weights"] += extra
        return MemoryEstimate(options, parts, floor.available, weight_sets=sets, kept_layers=kept)

    def kept_layers(self, options: Options) -> int:
        """Gives how many layers of offloaded weights are to stay in memory all the same."""
        return self.estimate(options).kept_layers if options.offload == "on" else 0

    def weight_sets(self, options: Options) -> int:
        """Gives how many layers' streamed weights the device is to hold."""
        return self.estimate(options).weight_sets if self._spec(options).streams else 1

    def ladder(self, asked: Options) -> list[Options]:
        """Lists the options that `asked` leaves open, each slower than those before it."""
        may_stream = not self._spec(asked).trains_base and is_auto(asked, "weights") and not is_on_gpu(asked)
        if may_stream and (self._in_use(asked.quantize).quantization or asked.offload == "on"):
            asked = asked.replace(weights="streamed")
        ways = [asked]
        if may_stream and is_auto(asked, "weights"):
            ways.append(asked.replace(weights="streamed"))
        if self.backward and is_auto(asked, "recompute"):
            ways.append(ways[-1].replace(recompute="on"))
        uses_gpu = is_on_gpu(asked) or asked.gpu_share not in (0, "auto")
        if is_auto(asked, "offload") and not uses_gpu and self._gains_from_disk(ways[-1]):
            ways += [each.replace(offload="on") for each in ways if self._spec(each).streams]
        return ways

    def offloads(self, asked: Options) -> bool:
        """Says whether the run leaves its weights on disk."""
        return self.ladder(asked)[-1].offload == "on" and self.choose(asked).offload == "on"

    def disk_bytes(self, options: Options) -> int:
        """Counts the bytes that a pass reads from disk, forward and backward."""
        storage = self._in_use(options.quantize)
        spec = replace(self._spec(options), kept_layers=self.kept_layers(options))
        return sum(disk.bytes_read(spec, storage.nbytes)) if storage.is_mapped else 0

    def choose(self, asked: Options) -> Options:
        """Gives the first way on the ladder that fits, or else the last."""
        *ways, last = self.ladder(asked)
        return next((options for options in ways if self.is_within(options, own_memory())), last)

    def fit(self, asked: Options, ranks: Ranks) -> Options:
        """Turns on the savings that memory calls for, on all ranks if on any."""
        ways = self.ladder(asked)
        options = ways[int(ranks.largest(ways.index(self.choose(asked)))[0])]
        self.warn_if_quantizing_is_in_vain(options)
        if options.offload == "on" and not self._in_use(options.quantize).is_mapped:
            logger.warning(
                "--offload on has no effect: these weights were made or converted in memory, "
                "or are so small that they were read into it"
            )
        if not self.cache:  # A decoder may be built many times, and beside a trainer.
            self.warn_of_swapping(options, is_loaded=True)
        return options

    def check(self, asked: Options) -> MemoryEstimate:
        """Gives the estimate of the way that `choose` takes. If that cannot fit, it raises an Error."""
        options = self.choose(asked := asked.in_pieces())
        floor = self._floor(options)
        estimate = self.estimate(options) if floor.fits else floor  # A refusal waits for no dry run.
        if not estimate.fits:
            raise Error(
                f"this run needs {estimate}. {self.advice(asked)}; or set {LIMIT_VARIABLE} to allow swapping"
            )
        return estimate

    def advice(self, asked: Options) -> str:
        """Says which options would make a run fit."""
        leanest = "streamed" if asked.lora_rank else "auto"
        changes: dict[str, dict[str, object]] = {
            f"--weights {leanest}": {} if asked.weights == "auto" else {"weights": leanest},
            "--recompute on": {"recompute": "on"} if asked.recompute == "off" else {},
            "--offload on": {"offload": "auto"} if asked.offload == "off" else {},
            "--device ane": {"device": "ane"} if asked.device == "gpu" and self.storage.is_mapped else {},
            "--gpu-share 0": {"gpu_share": 0.0} if asked.gpu_share != "auto" else {},
            "--quantize none": {"quantize": "none"} if self.storage.is_mapped else {},
            "--fold 1": {"fold": asked.fold and 1, "lanes": asked.lanes and 1} if asked.fold else {},
            "--batch-size 1 (with a higher --accum)": {"batch_size": 1, "lanes": asked.lanes and 1},
            "--teacher-quantize int4": {"teacher_quantize": "int4"} if asked.teacher else {},
            "--lora-rank 8": {} if asked.lora_rank else {"lora_rank": 8, "dw_share": None},
            "--quantize int4": {} if self._in_use("none").quantization else {"quantize": "int4"},
            "--seq-len 256": {"seq_len": min(asked.seq_len, 256)},
        }
        useful = {name: change for name, change in changes.items() if asked.replace(**change) != asked}

        def fits(names: list[str]) -> bool:
            options = asked.replace(**{key: value for name in names for key, value in useful[name].items()})
            try:
                self._spec(options)
            except Error:
                return False
            return self.is_within(self.ladder(options)[-1], available_memory())

        if alone := [name for name in useful if fits([name])]:
            return f"It would fit with {' or '.join(alone)}"
        # Those that change least of what is learnt come first.
        together = [name for name in useful if name != "--quantize none"]
        for names in (together[:count] for count in range(2, len(together) + 1)):
            if fits(names):
                return f"It would fit with all of {', '.join(names)}"
        return "Even LoRA on one short row, in 4 bits, would not fit: choose a smaller model"

    def warn_of_swapping(self, options: Options, is_loaded: bool) -> None:
        """Warns if a run needs more memory than is free now, once for each estimate."""
        total = self.estimate(options).total
        held = self.storage.nbytes(self._shapes) if is_loaded and not self.storage.is_mapped else 0
        if total not in _warned and total > (free := free_memory() + held):
            _warned.add(total)
            logger.warning(
                f"this needs about {total / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is free now, so "
                f"the machine may swap, which is very slow. Close other apps, or set {LIMIT_VARIABLE} to "
                "what is free, and `auto` will save what it can"
            )

    def warn_if_quantizing_is_in_vain(self, options: Options) -> None:
        how, held = options.quantize, self._in_use("none")
        if how == "none" or (options.weights != "streamed" and not is_on_gpu(options)):
            return
        left = sum(size for name, size in self._sizes.items() if not is_quantizable(self._shapes[name]))
        if held.quantization and held.quantization.bits != BITS_OF[how]:
            logger.warning(f"--quantize {how} has no effect: this model is in {held} already")
        elif not self.storage.quantization and (share := left / sum(self._sizes.values())) > 0.25:
            logger.warning(
                f"--quantize {how} leaves {share:.0%} of this model as it is, in matrices whose rows are "
                f"not whole groups of {GROUP_SIZE}"
            )

    def trained_count(self, options: Options) -> int:
        spec = self._spec(options)
        shapes = self._shapes if spec.trains_base else adapter_shapes(spec) if spec.backward else {}
        return sum(map(math.prod, shapes.values()))

    def bytes_per_weight(self, options: Options) -> float:
        return self._in_use(options.quantize).nbytes(self._shapes) / sum(self._sizes.values())

    def bytes_read(self, options: Options, is_one_token: bool = False) -> int:
        """Counts the weights that the GPU reads in one forward pass. It only looks rows up in the stem's."""
        network = self.config.network
        unread = set(network.stem.tables) - set(network.head.matrices)
        storage = Storage() if self._spec(options).trains_base else self._in_use(options.quantize)
        shapes = {name: shape for name, shape in self._shapes.items() if name not in unread}
        for layer, node in network.experts.items() if is_one_token else ():
            for stack, (_, *matrix) in node.stacks.items():
                shapes[network.parameter_name(layer, stack)] = (node.router.top_k, *matrix)
        return storage.nbytes(shapes)

    def is_within(self, options: Options, limit: int) -> bool:
        return self._floor(options).total <= limit and self.estimate(options).total <= limit

    def _floor(self, options: Options) -> MemoryEstimate:
        """Gives a lower bound, which counts only the simplest part of the device and the activations."""
        spec, config = self._spec(options), self.config
        adapted = sum(map(math.prod, adapter_shapes(spec).values()))
        trained = self.trained_count(options)
        tables = (*config.network.stem.tables, *config.network.head.matrices)
        unstaged = {*tables, *config.network.stacks}
        in_layers = sum(size for name, size in self._sizes.items() if name not in unstaged)
        residuals = 2 + spec.backward_layers
        parts = {
            "weights": 4 * trained if spec.trains_base else self._frozen_bytes(spec) + 4 * adapted,
            "optimizer": 3 * 4 * trained,
            "device": 0 if spec.streams else 2 * in_layers,
            "activations": 4 * residuals * config.hidden_size * spec.tokens * spec.lanes,
            "Python": INTERPRETER,
        }
        if (split := Split.of(options)).gpu_rows:
            is_quantized = bool(self._in_use(options.quantize).quantization)
            parts["GPU"] = gpu_bytes(spec, split.gpu_rows, is_quantized, is_shared=split.device_rows > 0)
        if not split.device_rows:
            parts |= {"device": 0, "activations": 0}
        return MemoryEstimate(options, self._with_teacher(parts, options), available_memory(), is_floor=True)

    def _with_teacher(self, parts: dict[str, int], options: Options) -> dict[str, int]:
        """Adds a teacher. On fixed replies it runs before the passes begin, and leaves its output layer."""
        if not options.teacher or self.cache or self.config.pooling:
            return parts
        teacher, spec, split = teacher_budget(options.teacher), self._spec(options), Split.of(options)
        config, table = teacher.config, teacher.config.network.lm_head.table
        stored = teacher._in_use(options.teacher_quantize).nbytes({table: teacher._shapes[table]})
        logits = 4 * config.vocab_size * LmHeadPlan(spec, self.config.vocab_size).tokens * spec.lanes
        features = 4 * split.rows * options.seq_len * config.hidden_size
        in_steps = stored + features + (logits if split.device_rows else 0)
        in_steps += 4 * LOGIT_COPIES * MOST_LOGITS + stored if split.gpu_rows else 0

        def whole(rows: int) -> int:
            return teacher.estimate(teacher.choose(teacher_options(options, rows))).total - INTERPRETER

        if options.on_policy:
            in_steps += whole(options.batch_size)
        of_passes = sum(parts.get(name, 0) for name in ("device", "activations", "GPU"))
        if not spec.trains_base and self._in_use(options.quantize).is_mapped:
            of_passes += self._frozen_bytes(spec)  # The first pass reads them from their file.
        return parts | {"teacher": max(in_steps, whole(most_teacher_rows(options)) - of_passes)}

    def _frozen_bytes(self, spec: Spec) -> int:
        used = self._in_use(spec.quantize if spec.streams else "none")
        total = used.nbytes(self._shapes)
        if used.is_mapped:
            total -= used.nbytes({name: self._shapes[name] for name in self._layer_tables})
        if spec.offloads and used.is_mapped:
            total -= disk.bytes_spared(spec, used.nbytes)
        if used != self.storage and not self.storage.is_mapped:
            total += self.storage.nbytes(self._shapes)
        if not spec.streams and (used.quantization or used.dtype != "float32"):
            total += 4 * sum(self._sizes[name] for name in self.config.network.head.matrices)
        return total

    def _gains_from_disk(self, options: Options) -> bool:
        """Says whether offloading would save any memory."""
        spec, storage = self._spec(options), self._in_use(options.quantize)
        return spec.streams and storage.is_mapped and disk.bytes_spared(spec, storage.nbytes) > 0

    def _in_use(self, quantize: str) -> Storage:
        """Gives the form of the weights that the passes read. Quantised ones stay as they are."""
        storage = self.storage
        if storage.quantization or not (bits := storage.rounded_to or BITS_OF.get(quantize)):
            return storage
        in_floats = (name.removesuffix(".weight") for name in self.config.network.never_quantized)
        return Storage(storage.dtype, Quantization(bits), dict.fromkeys(in_floats))

    def _spec(self, options: Options) -> Spec:
        """Gives the device's spec. The GPU by itself reads weights as they are stored, as streaming does."""
        split = Split.of(options)
        if options.offload == "on":
            check_combination(options, self.backward)  # Neither unit's own options would show a conflict.
        if split.device_rows:
            options = split.on_device
        else:
            is_frozen = options.lora_rank or not self.backward
            options = split.on_gpu.replace(weights="streamed" if is_frozen else "auto")
        return Spec.of(self.config, with_defaults(options), self.backward, self.cache, self.trains_rows)

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return self.config.parameter_shapes()

    @property
    def _layer_tables(self) -> list[str]:
        """The embeddings for each layer, if there are any. Only the rows of a batch's tokens are read."""
        return [inputs.table] if (inputs := self.config.network.stem.layer_inputs) else []

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return {name: math.prod(shape) for name, shape in self._shapes.items()}


def teacher_budget(source: str) -> Budget:
    """Reads a teacher's shapes once for all the estimates of a run, since that may ask the hub."""
    settings = Path(source, "config.json").expanduser()
    try:
        return _peeked(source, os.path.getmtime(settings) if os.path.exists(settings) else 0.0)
    except Error as error:
        raise Error(f"--teacher: {error}") from None


@lru_cache(maxsize=4)
def _peeked(source: str, _changed: float) -> Budget:
    config = formats.peek_config(source)
    if config.pooling:
        raise Error(f"{source} is no language model: it gives one answer for a whole text")
    return Budget(config, formats.peek_storage(source), backward=False)


@lru_cache(maxsize=32)
def _allocations(spec: Spec) -> tuple[int, int, int]:
    """Gives the bytes of the device, of the passes' arrays, and of a second set of streamed weights."""
    dry = DryRun(spec)
    kernels = dry.executor.device_model.plan.all_kernels()
    # A baked weight is in our blob, and in the device's.
    baked = 2 * sum(len(kernel.layers) * kernel.baked_bytes for kernel in kernels)
    scratch = LIVE_RESULTS * max(kernel.largest_result for kernel in kernels)
    # Only a surface that both even and odd layers use is needed twice.
    by_parity: list[set[Surface]] = [set(), set()]
    for layer, slot, region in dry.executor.device_model.workspace.parameters():
        if is_streamed(spec, slot.operand):
            by_parity[layer % 2].add(region.surface)
    second_set = sum(surface.data.nbytes for surface in by_parity[0] & by_parity[1])
    return dry.device.nbytes + baked + scratch, dry.memory.nbytes, second_set


def own_memory() -> int:
    """Gives the most that `auto` lets a run take."""
    return int(available_memory() * (1 if os.environ.get(LIMIT_VARIABLE) else OWN_SHARE))


def available_memory() -> int:
    if text := os.environ.get(LIMIT_VARIABLE):
        try:
            return int(float(text) * 1e9)
        except (ValueError, OverflowError):
            raise Error(f"{LIMIT_VARIABLE} must be a number of gigabytes, not {text!r}") from None
    limits = [_physical_memory()]
    for path in map(Path, CONTAINER_LIMITS):
        if os.access(path, os.R_OK) and (limit := path.read_text().strip()).isdigit():
            limits.append(int(limit))
    return min(limits)


def free_memory() -> int:
    """Gives what the system could give now without swapping; all of its memory, if it does not say."""
    if LINUX_MEMORY.exists():
        found = re.search(r"MemAvailable:\s*(\d+) kB", LINUX_MEMORY.read_text())
        return 1024 * int(found[1]) if found else _physical_memory()
    # The percentage that macOS's `memory_pressure` prints as free.
    level = run_tool("/usr/sbin/sysctl", "-n", "kern.memorystatus_level").stdout.strip()
    return _physical_memory() * (int(level) if level.isdigit() else 100) // 100


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

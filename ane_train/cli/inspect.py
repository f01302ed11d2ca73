"""`ane-train inspect`"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ane_train import formats, mil
from ane_train.autotune.autotuner import check_positions
from ane_train.autotune.cost import CostModel, compile_seconds
from ane_train.autotune.disk import DISK_RATE
from ane_train.autotune.forecast import Forecaster
from ane_train.autotune.gpu_cost import GpuModel, chip_and_tier
from ane_train.autotune.lora_options import warn_of_too_many_layers
from ane_train.autotune.memory import Budget, MemoryEstimate
from ane_train.autotune.split import Split
from ane_train.cli.flags import add_option_flags, given_options
from ane_train.cli.survey import (
    check_size,
    compare_choices,
    compare_units,
    describe_options,
    describe_program,
    describe_step,
)
from ane_train.device import DEFAULT_CHIP
from ane_train.device.ane.system import this_mac
from ane_train.device.program_files import program_files, write_files
from ane_train.kernels import Plan, Spec
from ane_train.kernels.choices import as_flags, folded_steps, with_defaults
from ane_train.options import Options, checked_as, flag
from ane_train.runs.loading.inputs import NO_MODEL
from ane_train.runs.preview import preview_finetune
from ane_train.runs.showing.lines import token_rate
from ane_train.selftest.cases import random_source
from ane_train.support.checks import POSITIVE
from ane_train.support.errors import Error
from ane_train.support.terminal import duration, one_line, say, table
from ane_train.support.wording import counted

FORMAT_VERSION = 1
DESCRIPTION = """\
Say whether a training run fits in memory and suits the chip, and estimate its
speed on the Neural Engine, on the GPU and on both. No weights are read or
downloaded. With --data, the run is the one that `finetune` would make.

  ane-train inspect --model qwen3-0.6b --lora-rank 16 --seq-len 1024

A row is one sequence of tokens, and a step trains on one batch of rows."""
MAIN_OPTIONS = "model data teacher lora_rank quantize batch_size seq_len accum chip device gpu_share"
OTHER_OPTIONS = (
    "teacher_quantize on_policy lora_alpha lora_targets lora_layers "
    "plan weights activation recompute offload avoid tile dw_share classifier_share fold lanes"
)
DATA_OPTIONS = "eval_data columns mix tokenizer chat_template template_args loss epochs steps allow"
"""Those that only shape a run through its data."""
HELPS = {
    "data": "answer for the run that `finetune` would make of this data",
    "chip": "the chip to answer for, from m1 to m6; its GPU may be that of m4-pro, m4-max and so on",
    "device": "gpu answers for the GPU alone",
}
UNITS = {"ane": "Neural Engine", "gpu": "GPU", "both": "both"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.description = "%(prog)s --model SOURCE [options]", DESCRIPTION
    add_option_flags(parser, MAIN_OPTIONS.split(), group=parser, helps=HELPS)
    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print the results as one JSON object")
    add("--compare", action="store_true", help="also estimate the speed with other tuning options")
    add("--mil", action="store_true", help="also print each program in MIL, the Neural Engine's language")
    add("--save", metavar="FOLDER", help="write the programs to a new folder; their weights are random")
    add(
        "--disk-rate",
        type=float,
        default=DISK_RATE / 1e9,
        metavar="X",
        help="the GB/s to assume for weights that stay on disk (default: %(default)g)",
    )
    add_option_flags(parser, [*OTHER_OPTIONS.split(), "pack"])
    add_option_flags(parser, DATA_OPTIONS.split(), group=parser.add_argument_group("with --data"))


def run(arguments: argparse.Namespace) -> int:
    asked = Options.from_keywords(**given_options(arguments))
    if (source := asked.model) is None:
        raise Error(NO_MODEL)
    chip, gpu = units_of(asked.chip)
    config, dataset = formats.peek_config(source), None
    if asked.data:
        asked, dataset = preview_finetune(asked, config)
    elif idle := [name for name in DATA_OPTIONS.split() if name in asked.given]:
        raise Error(f"{flag(idle[0])} has no effect here without --data")
    asked = asked.in_pieces()
    check_size(with_defaults(asked), chip)
    check_positions(config, asked)
    warn_of_too_many_layers(asked, config)
    budget = Budget(config, formats.peek_storage(source))
    disk_rate = 1e9 * checked_as("disk_rate", arguments.disk_rate, POSITIVE)
    costs = CostModel(chip, budget.bytes_per_weight(asked), disk_rate)
    forecaster = Forecaster(budget, costs, gpu)
    forecast = forecaster.as_asked(asked)
    options, memory, split = forecast.options, forecast.memory, Split.of(forecast.options)
    kernels = Plan(Spec.of(config, split.on_device)).all_kernels() if split.device_rows else []
    sources = {kernel.name: random_source(kernel) for kernel in kernels}
    programs = [describe_program(kernel, sources[kernel.name], costs) for kernel in kernels]
    for program in programs if arguments.mil else ():
        program["mil"] = sources[program["name"]].text
    report: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "model": source,
        "parameters": config.parameter_count(),
        "active_parameters": config.active_parameter_count(),
        "layers": config.num_hidden_layers,
        "chip": chip.name,
        "gpu": gpu.name,
        "options": describe_options(options),
        "finetune": dataset and {"data": dataset.description, "steps": asked.steps, "lr": asked.lr},
        "memory_bytes": memory.total,
        "memory": {
            "stored_as": str(budget.storage),
            "parts": memory.parts,
            "limit_bytes": memory.available,
            "fits": memory.fits,
            "advice": None if memory.fits else budget.advice(asked),
        },
        "disk": _disk(budget, options, costs),
        "passes_rules": not any(program["violations"] for program in programs),
        "programs": programs,
        "modelled_compile_seconds": sum(map(compile_seconds, kernels)),
        "modelled_step": describe_step(forecast.step),
        "modelled_units": compare_units(forecaster, asked),
    }
    if not config.pooling:
        report["modelled_written_per_s"] = dict(
            zip(("ane", "gpu"), forecaster.written_per_s(asked), strict=True)
        )
        report["writing_fits_on_gpu"] = forecaster.writing_fits_on_gpu(asked)
    if asked.teacher:
        rate = forecaster.teacher_tokens_per_s(options)
        report["teacher"] = {"model": asked.teacher, "modelled_tokens_per_s": rate}
    if arguments.compare:
        alone = budget.choose(asked.replace(device="auto", gpu_share=0.0))
        report["modelled_choices"] = list(compare_choices(budget, alone, costs))
    if arguments.save is not None:
        if not sources:
            raise Error("--save writes the Neural Engine's programs, and a run on the GPU has none")
        _save(Path(arguments.save).expanduser(), sources)
    say(json.dumps(report, indent=2) if arguments.json else "\n".join(_lines(report, options, memory)))
    return 0


def units_of(name: str | None) -> tuple[mil.Chip, GpuModel]:
    """Gives the Neural Engine and the GPU of the chip with that name, or else of this Mac."""
    if name:
        chip, tier = chip_and_tier(name)
    else:
        chip, tier = chip_and_tier(mac.processor) if (mac := this_mac()) else (DEFAULT_CHIP, "")
        chip = chip if chip in mil.CHIPS else DEFAULT_CHIP
    return mil.chip(chip) if tier else mil.chip(chip).as_base(), GpuModel.of(chip, tier)


def _disk(budget: Budget, options: Options, costs: CostModel) -> dict[str, float] | None:
    if not (read := budget.disk_bytes(options)):
        return None
    per_step = read * -(-options.accum // folded_steps(options)) // options.accum
    return {"bytes_per_pass": read, "bytes_per_step": per_step, "bytes_per_s": costs.disk_rate}


def _save(folder: Path, sources: dict[str, mil.Source]) -> None:
    try:
        if folder.exists() and any(folder.iterdir()):
            raise Error(f"{folder} is not empty; choose another folder for --save")
        for name, source in sources.items():
            write_files(folder / name, program_files(source, name))
    except OSError as error:
        raise Error(f"cannot save the programs in {folder}: {error.strerror}") from None


def _lines(report: dict[str, Any], options: Options, memory: MemoryEstimate) -> Iterator[str]:
    programs, split = report["programs"], Split.of(options)
    size = f"{report['parameters']:,} parameters"
    if (active := report["active_parameters"]) < report["parameters"]:
        size += f", {active:,} of them for each token"
    yield f"{one_line(report['model'])}: {size}, {report['layers']} layers"
    trained = f"LoRA of rank {options.lora_rank}" if options.lora_rank else "every weight"
    if run := report["finetune"]:
        yield one_line(f"Data: {run['data']}")
        yield f"finetune would train {trained} for {counted(run['steps'], 'step')}, with --lr {run['lr']:g}"
    else:
        yield f"train would train {trained}. With --data, this answers for finetune instead."
    where = f"{report['chip']}, with {as_flags(options)}" if programs else f"the GPU of {report['gpu']}"
    if programs and split.gpu_rows:
        where += f", and {split.gpu_rows} of {split.rows} rows on the GPU"
    yield f"{options.batch_size} x {options.seq_len} tokens on {where}"
    yield f"Memory, estimated for weights in {report['memory']['stored_as']}: {memory}"
    yield "It fits." if memory.fits else f"It does not fit. {report['memory']['advice']}."
    if disk := report["disk"]:
        yield _disk_line(disk, folded_steps(options))
    if programs:
        yield from _program_lines(programs, report["passes_rules"], report["chip"])
        yield f"Compiling them once is modelled to take {duration(report['modelled_compile_seconds'])}."
    yield from _step_lines(report["modelled_step"], folded_steps(options))
    yield from _unit_lines(report)
    if "modelled_choices" in report:
        yield "\nEach choice, modelled:"
        columns = ("plan", "weights", "dW share", "classifier share", "fold", "lanes", "ms", "tokens/s")
        yield from table(columns, [_choice_row(choice) for choice in report["modelled_choices"]])
    for program in programs:
        if "mil" in program:
            yield f"\n// {program['name']}"
            for port in program["inputs"] + program["outputs"]:
                yield f"// {port['name']} holds {', '.join(port['holds'])}"
            yield program["mil"].rstrip()


def _disk_line(disk: dict[str, float], folded: int) -> str:
    read, rate = disk["bytes_per_pass"], disk["bytes_per_s"]
    steps = f"A fold of {folded} steps" if folded > 1 else "A step"
    return (
        f"The weights stay on disk. {steps} reads {read / 1e9:,.1f} GB, which takes {read / rate:,.1f} s "
        f"at the {rate / 1e9:g} GB/s that the speeds below assume (--disk-rate)."
    )


def _program_lines(programs: list[dict[str, Any]], passes_rules: bool, chip: str) -> Iterator[str]:
    heading = ("program", "ops", "inputs", "in MB", "out MB", "blob MB", "GFLOP", "modelled ms", "rules")
    yield ""
    yield from table(heading, [_program_row(program) for program in programs])
    for program in programs:
        yield from (f"{program['name']}: {violation}" for violation in program["violations"])
    verdict = "Every program passes" if passes_rules else "Training is refused under"
    yield f"\n{verdict} the rules of {chip}."


def _step_lines(step: dict[str, Any], folded: int) -> Iterator[str]:
    phases = sorted(step["phases"].items(), key=lambda item: -item[1])
    steps = f"A fold of {folded} steps" if folded > 1 else "A step"
    yield f"\n{steps}, modelled from published figures and not measured, with its share of an update:"
    yield f"  {step['seconds'] * 1e3:.1f} ms, {_speed(step)} tokens/s"
    if step["dispatches"]:
        yield f"  {step['dispatches']} dispatches, {step['staged_bytes'] / 1e6:.0f} MB staged"
    units = {"Neural Engine": "device_seconds", "Accelerate": "sgemm_seconds", "GPU": "gpu_seconds"}
    busy = (f"{name} {step[key] * 1e3:.1f} ms" for name, key in units.items() if step[key])
    yield f"  busy: {', '.join(busy)}"
    yield f"  host thread, ms: {', '.join(f'{name} {seconds * 1e3:.1f}' for name, seconds in phases)}"


def _unit_lines(report: dict[str, Any]) -> Iterator[str]:
    run, units = report["finetune"], report["modelled_units"]
    rows = []
    for name, unit in units.items():
        options = unit["options"]
        flags = {
            "ane": "--device ane",
            "gpu": "--device gpu",
            "both": f"--gpu-share {options['gpu_share']:.3g}",
        }
        memory = f"{unit['memory_bytes'] / 1e9:,.1f}{'' if unit['fits'] else ', too much'}"
        rows.append([UNITS[name], flags[name], _speed(unit), memory])
        if run:
            tokens = run["steps"] * options["batch_size"] * options["seq_len"]
            rows[-1].append(" to ".join(duration(tokens / rate) for rate in unit["tokens_per_s_range"][::-1]))
    yield f"\nOn {report['gpu']}, once the run has tuned itself, modelled:"
    yield from table(("trains on", "with", "tokens/s", "GB", *(["all steps"] if run else [])), rows)
    if teacher := report.get("teacher"):
        rate = token_rate(teacher["modelled_tokens_per_s"])
        yield f"Beside that, the teacher reads each example once, at about {rate} tokens/s."
    if "both" not in units and not report["disk"]:
        yield "A pass has too few rows to share between both."
    if written := report.get("modelled_written_per_s"):
        gpu_caveat = "" if report["writing_fits_on_gpu"] else " of a Mac with more memory"
        yield (
            f"Generation: about {token_rate(written['gpu'])} tokens/s on the GPU{gpu_caveat}, "
            f"and {token_rate(written['ane'])} on the Neural Engine."
        )


def _program_row(program: dict[str, Any]) -> list[str]:
    sizes = [sum(port["bytes"] for port in program[side]) for side in ("inputs", "outputs")]
    return [
        program["name"],
        str(program["ops"]),
        str(len(program["inputs"])),
        *(f"{size / 1e6:.2f}" for size in (*sizes, program["blob_bytes"])),
        f"{program['flops'] / 1e9:.2f}",
        f"{program['modelled_seconds'] * 1e3:.2f}",
        f"{len(program['violations'])} broken" if program["violations"] else "pass",
    ]


def _choice_row(choice: dict[str, Any]) -> list[str]:
    shares = (f"{choice[name]:g}" for name in ("dw_share", "classifier_share", "fold", "lanes"))
    speed = f"{choice['seconds'] * 1e3:.1f}", _speed(choice)
    return [choice["plan"], choice["weights"], *shares, *speed]


def _speed(step: dict[str, Any]) -> str:
    return " to ".join(f"{rate:,.10g}" for rate in step["tokens_per_s_range"])

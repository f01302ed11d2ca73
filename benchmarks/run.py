"""Times training steps beside other trainers, or probes the hardware. Writes tables, JSON and plots."""

from __future__ import annotations

import argparse
import dataclasses
import json
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import encoders
import probes
import report
import tasks
from cases import SUITES, Case
from job_suites import JOB_SUITES
from random_checkpoints import SHAPES
from rich.console import Console

import ane_train
from ane_train.device import open_device
from ane_train.formats import peek_config
from ane_train.support import native

FORMAT_VERSION = 1
MODEL = "stories110m"
EMULATOR_NOTICE = "These are times of the emulator on this CPU. They say nothing about a Neural Engine."


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--suite",
        nargs="+",
        choices=[*SUITES, *JOB_SUITES, "probes"],
        default=[],
        help="default: step",
    )
    parser.add_argument(
        "--probes", nargs="*", choices=[*probes.PROBES], help="run these hardware probes, or all of them"
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help="the smallest probes; memory with no emulated arithmetic; finetune on less data",
    )
    parser.add_argument("--model", help=f"default: {MODEL}; for the suite finetune, {tasks.MODEL}")
    parser.add_argument(
        "--data",
        type=Path,
        help="chats for finetune's default job, and for distillation; made-up ones if not given. For "
        "encoders, Banking77's folder or its name on Hugging Face",
    )
    jobs = [name for suite in JOB_SUITES.values() for name in suite.jobs]
    parser.add_argument(
        "--jobs", nargs="+", choices=jobs, default=jobs, help="those of the suites of whole jobs"
    )
    parser.add_argument(
        "--peer-rates",
        nargs="+",
        type=float,
        default=encoders.PEER_RATES,
        help="for the suite encoders, the rates among which transformers' is tuned",
    )
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--steps", type=int, default=6, help="timed steps in a case; the median is reported")
    parser.add_argument("--device", choices=["auto", "ane", "emulator"], default="auto")
    parser.add_argument("--chip", help="the chip that the emulator follows")
    parser.add_argument(
        "--out", type=Path, default=Path("benchmark-results"), help="folder for JSON and plots"
    )
    arguments = parser.parse_args()
    if min(arguments.batch_size, arguments.seq_len, arguments.steps) < 1:
        parser.error("--batch-size, --seq-len and --steps must be at least 1")
    if "encoders" in arguments.suite and not arguments.data:
        parser.error("the suite encoders needs --data, with a training and a test split of texts and classes")
    if arguments.probes is not None and "probes" not in arguments.suite:
        arguments.suite.append("probes")
    if arguments.quick and not any(
        each.endswith(("probes", "memory", "finetune")) for each in arguments.suite
    ):
        parser.error("--quick goes with --probes, or with the suites of memory and finetune")
    return arguments


def describe_machine() -> dict[str, Any]:
    if sys.platform == "darwin":
        cpu = subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    else:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next(
            (line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()
        )
    return {
        "cpu": cpu,
        "threads": native.thread_count(),
        "instruction_set": native.INSTRUCTION_SET,
        "os": platform.platform(),
        "python": platform.python_version(),
    }


def measure(case: Case) -> dict[str, Any]:
    row = dataclasses.asdict(case)
    command = [sys.executable, str(Path(__file__).with_name("measure.py")), json.dumps(row)]
    finished = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if finished.returncode:
        return row | {"error": f"its process ended with status {finished.returncode}"}
    return row | dict(json.loads(finished.stdout.splitlines()[-1]))


def record_jobs(
    suite: str,
    results: Iterator[dict[str, Any]],
    line: Callable[[dict[str, Any]], str],
    out: Path,
    header: dict[str, Any],
    console: Console,
) -> None:
    """Prints and stores each job's result as soon as it is there, since each takes minutes."""
    path, done = out / f"{suite}.json", []
    for result in results:
        done.append(result)
        console.print(line(result))
        path.write_text(json.dumps(header | {"suite": suite, "results": done}, indent=2) + "\n")
    console.print(f"wrote {path}")


def run(arguments: argparse.Namespace, console: Console) -> bool:
    model = arguments.model or MODEL
    if model not in SHAPES:
        peek_config(model)
    with open_device(arguments.device, arguments.chip, exact=arguments.chip is not None) as device:
        description, emulated = device.description, device.name == "emulator"
    machine = describe_machine()
    title = f"{description}; {machine['cpu']}, {machine['threads']} threads, {machine['os']}"
    title += f"\n{EMULATOR_NOTICE}" if emulated else ""
    console.print(title)
    arguments.out.mkdir(parents=True, exist_ok=True)
    header = {"version": FORMAT_VERSION, "device": description, "emulated": emulated, "machine": machine}

    options = {"device": arguments.device, "chip": arguments.chip}
    base = Case("", "ane_train", model, arguments.batch_size, arguments.seq_len, arguments.steps, options)
    succeeded = True
    for suite in arguments.suite or ["step"]:
        if suite == "probes":
            succeeded &= probes.run_suite(
                arguments.probes, arguments.quick, device, header, title, arguments.out, console
            )
            continue
        if jobs := JOB_SUITES.get(suite):
            record_jobs(suite, jobs.results(arguments, options), jobs.line, arguments.out, header, console)
            continue
        cases, notes = SUITES[suite](base, sys.platform == "darwin")
        if suite.endswith("memory") and arguments.quick and emulated:
            cases = [case.but(case.name, options={"quick": True}) for case in cases]
        rows = []
        for index, case in enumerate(cases, 1):
            print(
                f"[{index}/{len(cases)}] {report.label(dataclasses.asdict(case))}",
                file=sys.stderr,
                flush=True,
            )
            rows.append(measure(case))
        report.add_ratios(rows)
        report.print_tables(rows, console)
        path = arguments.out / f"{suite}.json"
        path.write_text(json.dumps(header | {"suite": suite, "results": rows}, indent=2) + "\n")
        notes.append(f"wrote {path}")
        try:
            if any("step_s" in row for row in rows):
                report.plot(rows, title, path.with_suffix(".png"))
                notes.append(f"wrote {path.with_suffix('.png')}")
        except ModuleNotFoundError:
            notes.append("there is no plot: pip install matplotlib")
        console.print("\n".join(notes))
        succeeded &= not any("error" in row for row in rows)
    return succeeded


def main() -> None:
    console = Console(
        markup=False, highlight=False, soft_wrap=True, width=None if sys.stdout.isatty() else 140
    )
    try:
        sys.exit(0 if run(parse_arguments(), console) else 1)
    except (ane_train.Error, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()

"""Runs probes in fresh processes: each has its own allowance of compiles, and a crash costs one point."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from rich.console import Console

from ane_train.device import Device
from probes import display
from probes.catalogue import PROBES
from probes.sizes import SIZES
from probes.timing import Row

PATIENCE_SECONDS = 900
ROW_START = '{"'


def run_suite(
    names: Sequence[str], quick: bool, device: Device, header: Row, title: str, out: Path, console: Console
) -> bool:
    """Runs the named probes, or all, on devices like that one. False if any point failed."""
    sizes, emulated = "quick" if quick else device.name, device.name == "emulator"
    results: dict[str, Row] = {}
    document = header | {"suite": "probes", "chip": device.chip.name, "quick": quick}
    document |= {"notice": display.EMULATOR_MARK} if emulated else {}
    document |= {"sizes": asdict(SIZES[sizes]), "results": results}
    path, picture = out / "probes.json", out / "probes.png"
    picture.unlink(missing_ok=True)
    for name in dict.fromkeys(names or PROBES):
        probe = PROBES[name]
        results[name] = {"title": probe.title, "figure": probe.figure, "x_label": probe.x_label}
        results[name] |= {"note": probe.emulator_note} if emulated and probe.emulator_note else {}
        results[name]["points"] = measure(name, sizes, device)
        path.write_text(json.dumps(document, indent=2) + "\n")
        display.print_table(results[name], emulated, console)
    console.print(f"\nwrote {path}")
    try:
        title += "\nQuick trial: these sizes are too small to show what a device can do." if quick else ""
        display.plot(list(results.values()), title, emulated, picture)
        console.print(f"wrote {picture}")
    except ModuleNotFoundError:
        console.print("there is no plot: pip install matplotlib")
    return not any("error" in row for result in results.values() for row in result["points"])


def measure(name: str, sizes: str, device: Device) -> list[Row]:
    probe = PROBES[name]
    points = list(probe.points(SIZES[sizes]))
    rows: list[Row] = []
    while (first := len(rows)) < len(points):
        stop = first + 1 if probe.process_per_point else len(points)
        printed, ending = _run_worker(name, sizes, device.name, device.chip.name, str(first), str(stop))
        found = [json.loads(line) for line in printed.splitlines(keepends=True) if _is_row(line)]
        # The point after the last row is the one at which the process ended, if it ended early.
        outcomes = [*found, {"error": ending}]
        rows += [point.row(outcome) for point, outcome in zip(points[first:stop], outcomes, strict=False)]
    return rows


def _is_row(line: str) -> bool:
    """The framework prints messages of its own, and a crash can cut a line short."""
    return line.startswith(ROW_START) and line.endswith("}\n")


def _run_worker(*arguments: str) -> tuple[str, str]:
    """What it printed, and how it ended."""
    paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    try:
        finished = subprocess.run(
            [sys.executable, "-P", "-m", "probes", *arguments],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
            stdout=subprocess.PIPE,
            timeout=PATIENCE_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired as late:
        printed, ending = late.stdout or b"", f"its process was stopped after {PATIENCE_SECONDS} s"
    else:
        printed, ending = finished.stdout, f"its process ended with status {finished.returncode}"
    return printed.decode(errors="replace"), ending

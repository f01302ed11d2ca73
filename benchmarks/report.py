"""Shows the training benchmarks' results as tables and as a plot."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

Row = dict[str, Any]


def add_ratios(rows: list[Row]) -> None:
    """Each step's time over PyTorch's on the CPU, for the same model and batch."""

    def shape(row: Row) -> tuple[Any, ...]:
        return row["model"], row["batch_size"], row["seq_len"]

    timed = [row for row in rows if "step_s" in row]
    torch = {shape(row): row["step_s"] for row in timed if row["runner"] == "torch-cpu"}
    for row in timed:
        if shape(row) in torch:
            row["time_over_torch"] = row["step_s"] / torch[shape(row)]


def label(row: Row) -> str:
    return f"{row['model']} {row['batch_size']}x{row['seq_len']} {row['name']}"


def print_tables(rows: list[Row], console: Console) -> None:
    table = Table("case", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in (
        "tokens/s",
        "targets/s",
        "mJ a target",
        "step ms",
        "x torch",
        "peak GB",
        "dispatches",
        "staged MB",
    ):
        table.add_column(heading, justify="right")
    for row in rows:
        if "step_s" in row:
            counters = row.get("counters")
            table.add_row(
                label(row),
                f"{row['tokens_per_s']:,.0f}",
                f"{row['target_tokens_per_s']:,.0f}",
                f"{joules * 1e3:.2f}" if (joules := row.get("joules_per_target")) else "",
                f"{row['step_s'] * 1e3:,.0f}",
                f"{row['time_over_torch']:.2f}" if "time_over_torch" in row else "",
                f"{row['peak_bytes'] / 1e9:.2f}",
                f"{counters['dispatches']:.0f}" if counters else "",
                f"{counters['staged_bytes'] / 1e6:.1f}" if counters else "",
            )
    if table.rows:
        console.print(table)
    for row in rows:
        if detail := _detail(row):
            console.print(f"{label(row)}: {detail}")


def _detail(row: Row) -> str:
    if "error" in row:
        return f"FAILED: {row['error']}"
    if "python_s" in row:
        return f"{row['python_s'] * 1e3:.2f} ms a step in Python, outside native calls"
    if "estimate_bytes" in row:
        peak, estimate, choice = row["peak_bytes"] / 1e9, row["estimate_bytes"] / 1e9, row["choice"]
        how = f"weights {choice['weights']}, recompute {choice['recompute']}"
        how += ", with the arithmetic left out" if row["options"]["quick"] else ""
        return f"peak {peak:.2f} GB, estimated {estimate:.2f} ({estimate / peak - 1:+.0%}); {how}"
    if "tokenise_s" in row:
        batch, peak = row["batch_s"] * 1e6, row["peak_bytes"] / 1e9
        return f"{row['tokenise_s']:.1f} s to tokenise, {batch:.0f} us a batch, peak {peak:.2f} GB"
    phases = sorted(row["phase_s"].items(), key=lambda item: -item[1])
    return ", ".join(f"{phase} {seconds * 1e3:,.0f} ms" for phase, seconds in phases if seconds >= 5e-4)


def plot(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    timed = [row for row in rows if "step_s" in row][::-1]
    figure = Figure(figsize=(12, 2 + 0.4 * len(timed)), layout="constrained")
    figure.suptitle(title, fontsize=10)
    speed, phases, memory = figure.subplots(1, 3, sharey=True, width_ratios=(1, 1.6, 1))
    places = range(len(timed))
    colours = ["C0" if row["runner"] == "ane_train" else "0.6" for row in timed]
    speed.barh(
        places, [row["tokens_per_s"] for row in timed], color=colours, tick_label=list(map(label, timed))
    )
    speed.set_xlabel("tokens/s, by the wall clock")
    memory.barh(places, [row["peak_bytes"] / 1e9 for row in timed], color=colours)
    memory.set_xlabel("peak memory, GB")
    left = [0.0] * len(timed)
    for phase in dict.fromkeys(phase for row in reversed(timed) for phase in row["phase_s"]):
        widths = [1e3 * row["phase_s"].get(phase, 0.0) / row["batch_size"] for row in timed]
        phases.barh(places, widths, left=left, label=phase)
        left = [start + width for start, width in zip(left, widths, strict=True)]
    phases.set_xlabel("ms for each row of the batch")
    figure.legend(loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(path, dpi=120)

"""Shows the training benchmarks' results as tables and as a plot."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

Row = dict[str, Any]
SHAPE = ("model", "batch_size", "seq_len")


def add_ratios(rows: list[Row]) -> None:
    """Sets each row beside its peer's for the same model and batch."""
    for row, other in itertools.product(rows, rows):
        if "error" in row or "error" in other or any(row[key] != other[key] for key in SHAPE):
            continue
        if other["runner"] == "torch-cpu" and "step_s" in row:
            row["time_over_torch"] = row["step_s"] / other["step_s"]
        if other["runner"].startswith("mlx-lm") and "cpu_s" in row and row is not other:
            rate = "tokens_per_s" if "step_s" in row else "written_per_s"
            row["time_over_mlx_lm"] = other[rate] / row[rate]
            row["cpu_time_over_mlx_lm"] = row["cpu_s"] / other["cpu_s"]
            if "replies" in row:
                pairs = zip(row["replies"], other["replies"], strict=True)
                row["replies_like_mlx_lm"] = sum(ours == theirs for ours, theirs in pairs)
        if row["runner"] == "peak" and "gpu_share" in row["options"] and "gpu_share" not in other["options"]:
            row["peak_over_unshared"] = row["peak_bytes"] / other["peak_bytes"]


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
            console.print(f"{label(row)}: {detail}{_beside_mlx_lm(row)}")


def _beside_mlx_lm(row: Row) -> str:
    if "time_over_mlx_lm" not in row:
        return ""
    text = (
        f"; {row['time_over_mlx_lm']:.2f} times mlx-lm's time ({row['cpu_time_over_mlx_lm']:.2f} by CPU time)"
    )
    if "replies" in row:
        text += f", and {row['replies_like_mlx_lm']} of {len(row['replies'])} replies are the same"
    return text


def _detail(row: Row) -> str:
    if "error" in row:
        return f"FAILED: {row['error']}"
    if "python_s" in row:
        return f"{row['python_s'] * 1e3:.2f} ms a step in Python, outside native calls"
    if "written_per_s" in row:
        energy = f", {joules * 1e3:.1f} mJ a token" if (joules := row["joules_per_token"]) else ""
        return f"{row['written_per_s']:,.1f} tokens/s{energy}, peak {row['peak_bytes'] / 1e9:.2f} GB"
    if "gpu_rows" in row:
        return (
            f"auto gave the GPU {row['gpu_rows']} rows, where {row['best_gpu_rows']} is best; a step took "
            f"{row['time_over_longer_delay']:.2f} times the longer delay"
        )
    if "over_longer" in row:
        times = (f"{over:.2f} at {float(ratio):g}" for ratio, over in row["over_longer"].items())
        return (
            f"no weight is read more than {row['most_reads']} times; a step over the longer of reading and "
            f"computing, by their ratio: {', '.join(times)}"
        )
    if "estimate_bytes" in row:
        peak, estimate, choice = row["peak_bytes"] / 1e9, row["estimate_bytes"] / 1e9, row["choice"]
        how = f"weights {choice['weights']}, recompute {choice['recompute']}, offload {choice['offload']}"
        how += (
            f", {ratio:.2f} times the peak without the GPU"
            if (ratio := row.get("peak_over_unshared"))
            else ""
        )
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

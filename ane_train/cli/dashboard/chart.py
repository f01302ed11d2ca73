"""Curves in text: Braille characters give each cell two by four dots."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from rich.text import Text

from ane_train.training.curves import Point, averaged, value_range

BRAILLE = 0x2800
DOT_BITS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))
LABEL_WIDTH = 8


def chart(curves: dict[str, list[Point]], last_step: int, width: int, height: int, plain: bool) -> list[Text]:
    """`height` lines. `curves` is by style, and a later one covers an earlier. `plain` keeps to ASCII."""
    columns, rows = width - LABEL_WIDTH - 1, height - 1
    curves = {style: averaged(points, 2 * columns) for style, points in curves.items() if points}
    if not curves or columns < 2 or rows < 2:
        return [Text() for _ in range(height)]
    low, high = value_range([point for points in curves.values() for point in points])
    cells: dict[tuple[int, int], tuple[str, str]] = {}
    for (style, points), mark in zip(curves.items(), itertools.cycle(".o")):
        across, down = (2 * columns - 1) / last_step, (4 * rows - 1) / (high - low)
        corners = [(round(min(x, last_step) * across), round((high - y) * down)) for x, y in points]
        bits: dict[tuple[int, int], int] = {}
        for x, y in _joined(corners):
            bits[x // 2, y // 4] = bits.get((x // 2, y // 4), 0) | DOT_BITS[x % 2][y % 4]
        cells |= {cell: (mark if plain else chr(BRAILLE + dots), style) for cell, dots in bits.items()}
    lines = []
    for row in range(rows):
        # A label stands for the middle of its row, but for the two that give the range.
        value = high if row == 0 else low if row == rows - 1 else high - (high - low) * (row + 0.5) / rows
        is_labelled = row in (0, rows - 1) or (row % 3 == 0 and row < rows - 2)
        label = f"{value:.4g}" if is_labelled else ""
        axis = "|" if plain else "┤" if is_labelled else "│"
        marks = (cells.get((column, row), " ") for column in range(columns))
        lines.append(Text.assemble((f"{label:>{LABEL_WIDTH - 1}.{LABEL_WIDTH - 1}} {axis}", "dim"), *marks))
    return [*lines, Text(f"{'0':>{LABEL_WIDTH + 1}}{f'step {last_step:,}':>{columns}}", "dim")]


def _joined(corners: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    yield corners[0]
    for (x0, y0), (x1, y1) in itertools.pairwise(corners):
        count = max(abs(x1 - x0), abs(y1 - y0))
        for index in range(1, count + 1):
            yield round(x0 + (x1 - x0) * index / count), round(y0 + (y1 - y0) * index / count)

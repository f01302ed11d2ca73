"""Curves in text: Braille characters give each cell two by four dots."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from rich.text import Text

from ane_train.runs.showing.curves import Point, averaged, value_range

BRAILLE = 0x2800
DOT_BITS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))
LABEL_WIDTH = 7


@dataclass(frozen=True)
class Chart:
    """A line, and marks over it. A cell has one colour, so a second line would hide the first."""

    last_step: int
    line: list[Point]
    line_style: str
    marks: list[Point] = field(default_factory=list)
    mark_style: str = ""

    def draw(self, width: int, height: int, plain: bool) -> list[Text]:
        """`height` lines. `plain` keeps to ASCII."""
        columns, rows = width - LABEL_WIDTH - 2, height - 1
        if not (self.line or self.marks) or columns < 3 or rows < 2:
            return [Text() for _ in range(height)]
        line, marks = averaged(self.line, 2 * columns), averaged(self.marks, columns // 3)
        low, high = value_range(line + marks)

        def dot(point: Point) -> tuple[int, int]:
            across, down = min(point[0] / self.last_step, 1), (high - point[1]) / (high - low)
            return round(across * (2 * columns - 1)), round(down * (4 * rows - 1))

        bits: dict[tuple[int, int], int] = {}
        for x, y in _joined([dot(point) for point in line]):
            bits[x // 2, y // 4] = bits.get((x // 2, y // 4), 0) | DOT_BITS[x % 2][y % 4]
        cells = {
            cell: ("." if plain else chr(BRAILLE + dots), self.line_style) for cell, dots in bits.items()
        }
        cells |= {(x // 2, y // 4): ("o" if plain else "●", self.mark_style) for x, y in map(dot, marks)}
        lines = [
            Text.assemble(
                (_axis(row, rows, low, high, plain), "dim"),
                *(cells.get((column, row), " ") for column in range(columns)),
            )
            for row in range(rows)
        ]
        return [*lines, Text(f"{'0':>{LABEL_WIDTH + 2}}{f'step {self.last_step:,}':>{columns}}", "dim")]


def _axis(row: int, rows: int, low: float, high: float, plain: bool) -> str:
    if row not in (0, rows - 1) and (row % 3 or row == rows - 2):
        return " " * (LABEL_WIDTH + 1) + ("|" if plain else "│")
    # A label stands for the middle of its row, but for the two that give the range.
    value = high if row == 0 else low if row == rows - 1 else high - (high - low) * (row + 0.5) / rows
    label = f"{value:,.{0 if high >= 100 else 2 if high - low >= 0.5 else 3}f}"
    return f"{label if len(label) <= LABEL_WIDTH else f'{value:.1e}':>{LABEL_WIDTH}} {'+' if plain else '┤'}"


def _joined(corners: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    yield from corners[:1]
    for (x0, y0), (x1, y1) in itertools.pairwise(corners):
        count = max(abs(x1 - x0), abs(y1 - y0))
        for index in range(1, count + 1):
            yield round(x0 + (x1 - x0) * index / count), round(y0 + (y1 - y0) * index / count)

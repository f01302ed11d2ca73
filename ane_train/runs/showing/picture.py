"""A run's curves as a PNG. Pillow draws it: matplotlib takes longer to import than this takes in all."""

from __future__ import annotations

import io
import math

from PIL import Image, ImageDraw, ImageFont

from ane_train.runs.showing.curves import Curve, Curves, Point, averaged, value_range
from ane_train.support.terminal import one_line

WIDTH, HEIGHT = 900, 600
# Pillow does not smooth lines, so the picture is drawn larger and then reduced.
ZOOM = 2
LEFT, RIGHT = 70, WIDTH - 30
SMOOTH_POINTS = 120
INK, GRID, FAINT, BLUE, ORANGE, GREEN = "#333333", "#e6e6e6", "#c3d9ee", "#1f6fb5", "#e07b00", "#2a8a57"
RED = "#c0262d"
COLOURS = (GREEN, BLUE, ORANGE, RED, "#7a4fa3", INK)
PANEL = 170
"""The height of each small panel under the losses."""


def png(curves: Curves) -> bytes:
    """`curves` must have at least one record."""
    panels = _reward_panels(curves) if curves.is_rewarded else []
    panels.append(({"tokens/s": curves.tokens_per_s}, 0.0))
    height, (loss_name, val_name) = HEIGHT + PANEL * (len(panels) - 1), curves.names
    image = Image.new("RGB", (WIDTH * ZOOM, height * ZOOM), "white")
    canvas, last_step = _Canvas(image), curves.recent[-1]["step"]
    loss, val_loss = curves.loss.points(), curves.val_loss.points()

    upper = _Axes(canvas, 40, 380, last_step, loss + val_loss or [(0, 0)])
    upper.plot(loss, FAINT, 1)
    upper.plot(averaged(loss, SMOOTH_POINTS), BLUE, 2)
    upper.plot(val_loss, ORANGE, 2, marked=len(val_loss) <= 50)
    canvas.text((LEFT, 22), _labelled(f"training {loss_name}", curves.recent[-1]["loss"]), BLUE)
    if val_loss:
        label = _labelled(val_name, curves.last_val_loss)
        canvas.text((LEFT + 200, 22), f"{label} at step {curves.last_val_step}", ORANGE)
    if best := curves.best:
        upper.circle(best, RED)
        canvas.text((LEFT + 520, 22), f"{_labelled('best', best[1])} at step {best[0]:.0f}", RED)

    for index, (named, highest) in enumerate(panels):
        top, lines = 440 + PANEL * index, {name: curve.points() for name, curve in named.items()}
        every = [(0, 0), (0, highest), *(point for points in lines.values() for point in points)]
        axes = _Axes(canvas, top, top + 110, last_step, every)
        for place, (name, points) in enumerate(lines.items()):
            axes.plot(averaged(points, 3 * SMOOTH_POINTS), COLOURS[place], 2)
            canvas.text((LEFT + 135 * place, top - 16), one_line(name)[:20], COLOURS[place])
    canvas.text(((LEFT + RIGHT) / 2, height - 14), "step", INK, "mm")

    file = io.BytesIO()
    image.reduce(ZOOM).save(file, "PNG", compress_level=3)
    return file.getvalue()


def _reward_panels(curves: Curves) -> list[tuple[dict[str, Curve], float]]:
    """Gives the curves of each small panel by name, and a value that its scale must reach."""
    panels = [({"tokens in a reply": curves.reply_length}, 0.0), ({"share cut off": curves.cut_off}, 1.0)]
    return [(curves.reward_parts, 0.0), *panels] if curves.reward_parts else panels


def ticks(low: float, high: float, most: int) -> list[float]:
    """Round numbers from `low` to `high`."""
    least = (high - low) / most
    power = 10.0 ** math.floor(math.log10(least))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)
    return [gap * index for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _labelled(name: str, value: float | None) -> str:
    return name if value is None else f"{name} {value:.4f}"


class _Canvas:
    def __init__(self, image: Image.Image) -> None:
        self._draw = ImageDraw.Draw(image)
        self._font = ImageFont.load_default(13 * ZOOM)

    def text(self, at: Point, text: str, colour: str, anchor: str = "lm") -> None:
        self._draw.text((at[0] * ZOOM, at[1] * ZOOM), text, colour, self._font, anchor)

    def line(self, points: list[Point], colour: str, width: int) -> None:
        self._draw.line([(x * ZOOM, y * ZOOM) for x, y in points], colour, width * ZOOM)

    def dot(self, at: Point, colour: str) -> None:
        self._draw.ellipse([(value + side) * ZOOM for side in (-3.5, 3.5) for value in at], colour)

    def ring(self, at: Point, colour: str) -> None:
        box = [(value + side) * ZOOM for side in (-8, 8) for value in at]
        self._draw.ellipse(box, outline=colour, width=2 * ZOOM)


class _Axes:
    def __init__(self, canvas: _Canvas, top: int, bottom: int, last_step: int, points: list[Point]) -> None:
        self._canvas, self._top, self._bottom, self._last_step = canvas, top, bottom, last_step
        low, high = value_range(points)
        self._low, self._high = low - (high - low) * 0.03, high + (high - low) * 0.03
        for value in ticks(self._low, self._high, (bottom - top) // 30):
            _, y = self._place((0, value))
            canvas.line([(LEFT, y), (RIGHT, y)], GRID, 1)
            canvas.text((LEFT - 8, y), f"{value:,g}", INK, "rm")
        for step in ticks(0, last_step, min(10, last_step)):
            x, _ = self._place((step, low))
            canvas.line([(x, top), (x, bottom)], GRID, 1)
            canvas.text((x, bottom + 14), f"{step:,.0f}", INK, "mm")
        canvas.line([(LEFT, top), (LEFT, bottom), (RIGHT, bottom)], INK, 1)

    def plot(self, points: list[Point], colour: str, width: int, marked: bool = False) -> None:
        places = [self._place(point) for point in points]
        if len(places) > 1:
            self._canvas.line(places, colour, width)
        if marked or len(places) == 1:
            for place in places:
                self._canvas.dot(place, colour)

    def circle(self, point: Point, colour: str) -> None:
        self._canvas.ring(self._place(point), colour)

    def _place(self, point: Point) -> Point:
        across, up = min(point[0] / self._last_step, 1), (point[1] - self._low) / (self._high - self._low)
        return LEFT + across * (RIGHT - LEFT), self._bottom - up * (self._bottom - self._top)

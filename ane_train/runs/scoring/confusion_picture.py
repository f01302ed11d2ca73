"""Draws a classifier's confusion matrix as a PNG."""

from __future__ import annotations

import io
import os
from collections import Counter
from pathlib import Path
from typing import Any

from ane_train.formats.io import durable
from ane_train.runs.scoring.scores import Scores
from ane_train.support.errors import Error
from ane_train.support.wording import printable

MOST_CLASSES = 100
LONGEST_NAME = 40
CELL, MARGIN, FONT_SIZE = 30, 36, 13
INK, GRID = "#333333", "#e6e6e6"
RIGHT, WRONG = (31, 111, 181), (192, 38, 45)
NO_CLASS = "(no class)"


def check_picture(place: str | os.PathLike[str], models: int) -> Path:
    """Refuses a picture that could not be drawn, before anything is scored."""
    path = Path(place).expanduser()
    if models > 1:
        raise Error("--confusion-matrix is the picture of one model; score them one by one")
    if path.suffix.lower() != ".png" or not path.parent.is_dir():
        raise Error(
            f"--confusion-matrix takes a name that ends in .png, in a folder that exists, not {place}"
        )
    return path


def write_picture(scores: Scores, path: Path) -> None:
    if "confusions" not in scores:
        raise Error("--confusion-matrix needs a model and data in which each text has one class")
    with durable.writing(path):
        durable.replace_file(path, _png(scores))


def _png(scores: Scores) -> bytes:
    """Draws a row for each true class. A cell is as dark as its share of that row."""
    from PIL import Image, ImageDraw, ImageFont  # Not sooner, so that other scores do not wait for it.

    classes = scores["classes"]
    counts = Counter({(name, name): round(own["recall"] * own["examples"]) for name, own in classes.items()})
    counts.update({(each["expected"], each["predicted"]): each["count"] for each in scores["confusions"]})
    rows = _most_confused(scores)
    columns = [*rows, *([None] if any(predicted is None for _, predicted in counts) else [])]
    font = ImageFont.load_default(FONT_SIZE)
    part = f"; the {len(rows)} most confused of {len(classes):,} classes" if len(rows) < len(classes) else ""
    title = f"accuracy {scores['accuracy']:.1%}, macro F1 {scores['macro_f1']:.3f}{part}"
    edge = MARGIN + 10 + round(max(font.getlength(_shown(name)) for name in columns))
    cell = max(CELL, 8 + round(font.getlength(str(max(counts.values())))), min(64, 400 // len(columns)))
    top, width = edge + MARGIN, max(edge + cell * len(columns), round(font.getlength(title))) + MARGIN
    image = Image.new("RGB", (width, top + cell * len(rows) + MARGIN), "white")
    draw = ImageDraw.Draw(image)
    draw.text((MARGIN // 2, MARGIN // 2), title, INK, font, "lm")
    draw.text((edge + cell * len(columns) // 2, MARGIN + MARGIN // 2), "predicted", INK, font, "mm")
    _write_upwards(image, "true class", (MARGIN // 2, top + cell * len(rows) // 2 + 30), font)
    for column, predicted in enumerate(columns):
        _write_upwards(image, _shown(predicted), (edge + cell * column + cell // 2, top - 6), font)
    for row, expected in enumerate(rows):
        y = top + cell * row
        draw.text((edge - 6, y + cell // 2), _shown(expected), INK, font, "rm")
        for column, predicted in enumerate(columns):
            x, count = edge + cell * column, counts[expected, predicted]
            depth = 0.12 + 0.88 * count / classes[expected]["examples"] if count else 0.0
            shade = tuple(round(255 - depth * (255 - each)) for each in (RIGHT if row == column else WRONG))
            draw.rectangle((x, y, x + cell, y + cell), shade, GRID)
            if count:
                draw.text(
                    (x + cell // 2, y + cell // 2), str(count), "white" if depth > 0.55 else INK, font, "mm"
                )
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def _most_confused(scores: Scores) -> list[str]:
    misses: Counter[str] = Counter()
    for each in scores["confusions"]:
        misses.update(dict.fromkeys((each["expected"], each["predicted"]), each["count"]))
    kept = set(sorted(scores["classes"], key=lambda name: -misses[name])[:MOST_CLASSES])
    return [name for name in scores["classes"] if name in kept]


def _shown(name: str | None) -> str:
    text = NO_CLASS if name is None else " ".join(printable(name).split())
    return text if len(text) <= LONGEST_NAME else f"{text[: LONGEST_NAME - 3]}..."


def _write_upwards(image: Any, text: str, start: tuple[int, int], font: Any) -> None:
    from PIL import Image, ImageDraw

    strip = Image.new("L", (round(font.getlength(text)) + 2, 2 * FONT_SIZE))
    ImageDraw.Draw(strip).text((0, FONT_SIZE), text, 255, font, "lm")
    image.paste(INK, (start[0] - FONT_SIZE, start[1] - strip.width), strip.rotate(90, expand=True))

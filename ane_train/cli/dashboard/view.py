"""Lays the dashboard out. It is built from Text alone, which rich never reads as markup."""

from __future__ import annotations

import itertools
import textwrap

from rich.text import Text

from ane_train.cli.dashboard import summary
from ane_train.cli.dashboard.chart import Chart
from ane_train.cli.dashboard.state import RunState

LOSS, VALIDATION, SPEED = "cyan", "yellow", "green"
STATUS_STYLES = {"running": "green", "finished": "green", "failed": "red", "killed": "red"}
FIGURES_WIDTH = 44
PHASE_LABELS_WIDTH = 20
LEAST_HEIGHT_FOR_SPEED = 22


def view(state: RunState, width: int, height: int, plain: bool = False, footer: str = "") -> list[Text]:
    """Lines that fit the size. `plain` keeps the drawing to ASCII."""
    head = [Text(summary.title(state), "bold"), _progress(state, width, plain)]
    heading, text = summary.sample(state)
    foot = [
        *_numbers(state, width, plain),
        _rule(Text(heading, "bold"), width, plain),
        *map(Text, textwrap.wrap(text, max(width, 8), max_lines=max(1, height // 12), placeholder=" ...")),
    ]
    if problem := summary.failure(state):
        foot += [Text(line, "red") for line in textwrap.wrap(problem, max(width, 8))[:3]]
    if footer:
        foot.append(Text(footer, "dim"))
    lines = [*head, *_charts(state, width, height - len(head) - len(foot), plain), *foot][:height]
    for line in lines:
        line.truncate(width, overflow="crop" if plain else "ellipsis")
    return lines


def _progress(state: RunState, width: int, plain: bool) -> Text:
    style = STATUS_STYLES.get(state.status, "yellow")
    status, position = summary.status(state), summary.position(state)
    done = state.curves.recent[-1]["step"] / state.steps if state.curves.recent and state.steps > 0 else 0
    bar = _bar(done, width - len(status) - len(position) - 4, style, plain)
    return Text.assemble((status, f"bold {style}"), "  ", bar, "  ", position)


def _charts(state: RunState, width: int, height: int, plain: bool) -> list[Text]:
    curves = state.curves
    if height < 4 or not curves.recent:
        return [Text() for _ in range(height)]
    step, speed_height = curves.recent[-1]["step"], height // 4 if height >= LEAST_HEIGHT_FOR_SPEED else 0
    loss_name, val_name = curves.names
    legend = Text.assemble((loss_name, f"bold {LOSS}"), " and ", (val_name, f"bold {VALIDATION}"))
    losses = Chart(step, curves.loss.points(), LOSS, curves.val_loss.points(), VALIDATION)
    lines = [_rule(legend, width, plain), *losses.draw(width, height - speed_height - 1, plain)]
    if speed_height:
        lines.append(_rule(Text("tokens/s", f"bold {SPEED}"), width, plain))
        lines += Chart(step, curves.tokens_per_s.points(), SPEED).draw(width, speed_height - 1, plain)
    return lines


def _numbers(state: RunState, width: int, plain: bool) -> list[Text]:
    if not (figures := summary.figures(state)):
        return []
    left = [Text.assemble((f"{label:<15}", "dim"), value) for label, value in figures.items()]
    left.insert(0, _rule(Text("now" if state.is_alive else "last step", "bold"), FIGURES_WIDTH - 2, plain))
    room, shares = width - FIGURES_WIDTH, summary.phases(state)
    if len(shares) > len(figures):
        kept = len(figures) - 1
        shares[kept:] = [("the rest", sum(share for _, share in shares[kept:]))]
    right = [_rule(Text("time by phase", "bold"), room, plain)]
    for name, share in shares:
        bar = _bar(share, room - PHASE_LABELS_WIDTH, "magenta", plain)
        right.append(Text.assemble((f"{name:<12.12}", "dim"), f"{share:6.1%}  ", bar))
    for line in left:
        line.truncate(FIGURES_WIDTH, pad=True)
    return [Text.assemble(*pair) for pair in itertools.zip_longest(left, right, fillvalue="")]


def _bar(share: float, width: int, style: str, plain: bool) -> Text:
    filled = round(min(share, 1) * max(width, 0))
    full, empty = "#-" if plain else "━─"
    return Text.assemble((full * filled, style), (empty * (width - filled), "bright_black"))


def _rule(heading: Text, width: int, plain: bool) -> Text:
    return Text.assemble(heading, " ", (("-" if plain else "─") * (width - heading.cell_len - 1), "dim"))

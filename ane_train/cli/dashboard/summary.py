"""The dashboard's words and figures, for the screen and for plain lines alike. All are safe to print."""

from __future__ import annotations

from ane_train.cli.dashboard.state import RunState
from ane_train.options import POOLED_LOSSES
from ane_train.runs.callbacks import Record
from ane_train.runs.showing.curves import as_number
from ane_train.runs.showing.lines import LEAST_SHARE_SHOWN, number, seconds_left, token_rate
from ane_train.support.terminal import duration, one_line

MOST_CHARACTERS = 2000


def title(state: RunState) -> str:
    description = state.description
    ranks = f"{description.ranks} ranks" if description.ranks > 1 else ""
    parts = [state.folder.path.name, description.model.get("name"), ranks, description.device]
    return _safe(" | ".join(filter(None, parts)))


def position(state: RunState) -> str:
    if not state.curves.recent:
        return "no step yet"
    last = state.curves.recent[-1]
    text = f"step {last['step']:,}/{state.steps:,}  {duration(last['elapsed_s'])} spent"
    return text + (
        f"  {duration(seconds_left(last, state.steps))} left" if last["step"] < state.steps else ""
    )


def status(state: RunState) -> str:
    return _safe(state.status)


def figures(state: RunState) -> dict[str, str]:
    curves = state.curves
    if not curves.recent:
        return {}
    last, accuracy = curves.recent[-1], curves.last_val_accuracy
    validation = f"{number(curves.last_val_loss)} at step {curves.last_val_step:,}"
    if curves.best and curves.best[0] != curves.last_val_step:
        validation += f" (best {number(curves.best[1])} at {curves.best[0]:,.0f})"
    shown = {
        curves.names[0]: number(last["loss"]),
        "validation": "none yet" if curves.last_val_loss is None else validation,
        **(_reward_figures(last) if last["cut_off"] is not None else {}),
        **({} if accuracy is None else {"accuracy": f"{accuracy:.1%} of the held-out"}),
        "tokens/s": token_rate(last["tokens_per_s"]),
        "learning rate": f"{last['lr']:.2e}",
        "loss scale": f"{last['loss_scale']:,.10g}, {last['skipped_updates']:,.0f} updates skipped",
        "ANE use": _device_use(state),
        "memory": f"{last['memory_bytes'] / 1e9:,.2f} GB",
        "power": _power(last),
    }
    if (per_token := as_number(state.report.get("joules_per_token"))) is not None:
        shown["energy"] = f"{per_token:.3g} J a token"
    return shown


def phases(state: RunState) -> list[tuple[str, float]]:
    """Each phase's share of the whole time, largest first."""
    seconds = state.curves.recent[-1]["phase_seconds"] if state.curves.recent else {}
    whole = sum(value for value in seconds.values() if value > 0)
    shares = [(_safe(name), value / whole) for name, value in seconds.items() if value > 0]
    return sorted((entry for entry in shares if entry[1] > LEAST_SHARE_SHOWN), key=lambda entry: -entry[1])


def sample(state: RunState) -> tuple[str, str]:
    """A heading and the text."""
    if state.description.options.get("loss") in POOLED_LOSSES:
        return "sample", "none, as this model writes no text"
    if not state.sample:
        is_asked_for = any(map(state.description.options.get, ("sample_prompt", "reward")))
        return "sample", "none yet" if is_asked_for else "needs --sample-prompt"
    text = f"{state.sample.get('prompt', '')} > {state.sample.get('text', '')}"
    return _safe(f"sample at step {state.sample.get('step')}"), _safe(text)


def failure(state: RunState) -> str:
    return _safe(f"error: {state.report['error']}") if state.report.get("error") else ""


def plain_lines(state: RunState) -> list[str]:
    lines = [title(state), f"{status(state)}: {position(state)}"]
    lines += [f"  {label:<15}{value}" for label, value in figures(state).items()]
    if shares := phases(state):
        lines += ["time by phase", *(f"  {name:<15}{share:6.1%}" for name, share in shares)]
    return list(filter(None, [*lines, ": ".join(sample(state)), failure(state)]))


def _reward_figures(record: Record) -> dict[str, str]:
    parts = {f"  {_safe(name)[:12]}": number(value) for name, value in record["reward_parts"].items()}
    return parts | {"replies": f"{number(record['reply_length'], 0)} tokens, {record['cut_off']:.0%} cut off"}


def _device_use(state: RunState) -> str:
    """The share of the recent time that the device took."""
    recent = state.curves.recent
    first: Record = recent[0] if len(recent) > 1 else {"elapsed_s": 0.0, "phase_seconds": {}}
    seconds = recent[-1]["elapsed_s"] - first["elapsed_s"]
    busy = recent[-1]["phase_seconds"].get("device", 0.0) - first["phase_seconds"].get("device", 0.0)
    share = f"{min(max(busy / seconds, 0), 1) if seconds > 0 else 0:.0%}"
    options = state.description.options | state.description.resolved
    return f"{share} of the time" if options.get("device") == "ane" else f"none (emulator {share})"


def _power(record: Record) -> str:
    if watts := record["power_w"]:
        return f"{sum(watts.values()):.1f} W, ANE {watts.get('ane', 0.0):.1f} W"
    return "unavailable"


def _safe(text: str) -> str:
    return one_line(text[:MOST_CHARACTERS]).replace("\t", " ")

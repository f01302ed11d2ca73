"""Shows a run as plain lines: its steps, its validations and its closing report."""

from __future__ import annotations

import math
import time
from pathlib import Path
from typing import Any

from ane_train.data.rows.summary import shortened
from ane_train.options import POOLED_LOSSES
from ane_train.runs.callbacks import ENDS, Callback, Record, Report, RunInfo
from ane_train.support import shell
from ane_train.support.terminal import duration, one_line, say
from ane_train.support.wording import counted

LINES_IN_A_RUN = 100
MOST_SECONDS_BETWEEN_LINES = 30
LEAST_SHARE_SHOWN = 0.001
OUTCOMES = {
    "finished": "finished",
    "time_limit": "reached --max-time",
    "patience": "ran out of --patience",
    "spent": "had nothing more to learn from",
    "interrupted": "interrupted",
    "terminated": "told to end",
    "stopped": "stopped",
    "failed": "failed",
}

LONGEST_SYSTEM_TURN = 400


def number(value: float | None, digits: int = 4) -> str:
    return "not finite" if value is None else f"{value + 0.0:.{digits}f}"


def token_rate(value: float) -> str:
    """Whole tokens a second, but never fewer than two significant digits."""
    decimals = 1 - math.floor(math.log10(float(f"{value:.2g}"))) if 0 < value < 10 else 0
    return f"{value:,.{decimals}f}"


def seconds_left(record: Record, steps: int) -> float:
    """At the run's pace so far. A validation or sample before the first step would swamp that of a few."""
    apart = sum(record["phase_seconds"].get(phase, 0.0) for phase in ("setup", "validation", "sample"))
    spent = record["elapsed_s"] - apart
    return float(spent / record["step"] * (steps - record["step"]))


def validation_name(is_rewarded: bool) -> str:
    """Names what validation measures. With rewards it is shown as minus the stored loss."""
    return "held-out reward" if is_rewarded else "validation loss"


def step_figures(record: Record, digits: int = 4) -> str:
    """Words how well a step did. With rewards, the loss says nothing about that."""
    if "cut_off" not in record:
        return f"loss {number(record['loss'], digits)}"
    parts = [
        f"{key.removeprefix('reward/')} {number(x, 2)}"
        for key, x in record.items()
        if key.startswith("reward/")
    ]
    reward = f"reward {number(record.get('reward'), 3)}" + (f" ({', '.join(parts)})" if parts else "")
    length = counted(round(record["reply_length"]), "token")
    return one_line(f"{reward}  replies of {length}, {record['cut_off']:.0%} cut off")


def shown_reply(reply: dict[str, Any]) -> str:
    reward = "no reward" if reply["reward"] is None else f"reward {reply['reward']:.3g}"
    return one_line(f"  {reward}: {reply['prompt']} > {reply['reply']}")


def report_lines(report: Report, folder: Path | None, profile: bool = False) -> list[str]:
    """Gives the closing report. A run that only restarts has none."""
    if report["status"] not in OUTCOMES:
        return []
    folder = Path(report["folder"]) if "folder" in report else folder  # it may have been moved
    outcome, elapsed = OUTCOMES[report["status"]], report["elapsed_s"]
    lines = [f"{outcome} at step {report['step']:,} of {report['steps']:,}, after {duration(elapsed)}"]
    is_rewarded = "val_reward" in report
    sign = -1 if is_rewarded else 1
    if report["loss"] is not None and not is_rewarded:
        lines.append(f"  loss             {number(report['loss'])}")
    if report["val_loss"] is not None:
        lines.append(f"  {validation_name(is_rewarded):<17}{_validations(report, sign)}")
        lines += _source_losses(report, sign)
    if report["best_step"] not in (None, report["val_step"]):
        lines.append(
            f"  best             {number(sign * report['best_val_loss'])} {_moment(report['best_step'])}"
        )
    if ranked := _preference(report, "val_"):
        lines.append(f"  held-out pairs   {ranked.strip()}")
    if rightness := _rightness(report, "val_"):
        best = (
            f"; {_rightness(report, 'best_val_')}at the best"
            if report["model_step"] != report["step"]
            else ""
        )
        lines.append(f"  held-out         {rightness.strip()}{best.replace('  ', ' ')}")
    lines.append(
        f"  tokens/s         {token_rate(report['tokens_per_s'])} in training steps, and "
        f"{token_rate(report['overall_tokens_per_s'])} over the whole run"
    )
    lines.append(f"  examples/s       {_rate(report['examples_per_s'])}, for {report['examples']:,} in all")
    if "answer" not in report:
        targets = token_rate(report["target_tokens_per_s"])
        lines.append(f"  target tokens/s  {targets}, for {report['target_tokens']:,} in all")
    for label, key in (
        ("updates", "updates"),
        ("skipped updates", "skipped_updates"),
        ("restarts", "restarts"),
    ):
        if report[key]:
            lines.append(f"  {label:<17}{report[key]:,}")
    if report["joules_per_token"] is not None and report["mean_power_w"] is not None:
        power = (
            f"{report['mean_power_w']:.1f} W on average, {report['joules_per_token']:.3g} joules per token"
        )
        lines.append(f"  power            {power}")
    if gain := report.get("modelled_gpu_gain"):
        lines.append(f"  GPU              left free; {_gpu_gain(**gain)}")
    if profile:
        lines += _time_profile(report)
    if latest := report.get("checkpoint"):
        lines.append(f"checkpoint: {_nearby(latest)}")
        if report["best_checkpoint"] not in (None, latest):
            lines.append(f"best checkpoint: {_nearby(report['best_checkpoint'])}")
    lines += _handed_back(report, folder)
    if report.get("curves"):
        lines.append(f"curves: {_nearby(report['curves'])}")
    if comparison := report.get("comparison"):
        lines += _comparison_lines(comparison, folder)
    if "answer" in report and folder and report["status"] in ENDS:
        lines += _uses(_nearby(folder), report)
    if folder and report["status"] not in (*ENDS, "failed"):
        lines.append(f"to go on: {shell.command('train', '--resume', '--out', _nearby(folder))}")
    return [one_line(line) for line in lines]


def _handed_back(report: Report, folder: Path | None) -> list[str]:
    """Says which weights the user gets, where that is not plain."""
    lines, model = [], f"{_nearby(folder)} stands for" if folder else "the model has"
    if report["model_step"] != report["step"] and report["model_step"] == report["best_step"]:
        lines.append(f"{model} the best weights, those {_moment(report['model_step'])}")
    elif report["best_step"] not in (None, report["model_step"]):
        remark = "which tie with the best" if report["keeps_best"] else "and not the best"
        lines.append(f"{model} the last weights, {remark}")
    if report["beats_base"] is False:
        lines.append("no checkpoint beats the model that the run began with")
    return lines


def _preference(values: Record, prefix: str = "") -> str:
    """How the pairs of a step, or of a validation, were ranked. Empty for other data."""
    if values.get(f"{prefix}reward_accuracy") is None:
        return ""
    margin, accuracy = (values[f"{prefix}reward_{name}"] for name in ("margin", "accuracy"))
    return f"reward margin {number(margin, 3)}  accuracy {accuracy:.0%}  "


def _rightness(values: Record, prefix: str = "") -> str:
    """How right a pooled head's answers were in a step, or in a validation. Empty for other models."""
    if (accuracy := values.get(f"{prefix}accuracy")) is not None:
        return f"accuracy {accuracy:.{1 if prefix else 0}%}  "
    error = values.get(f"{prefix}mean_error")
    return "" if error is None else f"mean error {error:,.4g}  "


def _uses(run: str, report: Report) -> list[str]:
    """Gives the commands with which to go on from a run of a pooled head."""
    use = "embed" if report["answer"] == "embedding" else "predict"
    data = [] if report["val_loss"] is not None else ["--data", "FILE"]
    return [
        f"to try it: {shell.command(use, '--model', run, '--data', 'FILE')}",
        f"to score it: {shell.command('eval', '--model', run, *data)}",
        f"to export it: {shell.command('export', run, '--to', f'{run}-export')}",
    ]


def _validations(report: Report, sign: int) -> str:
    step, first = report["val_step"], report["initial_val_loss"]
    text = number(sign * report["val_loss"]) + ("" if step is None else f" {_moment(step)}")
    return text if step == 0 or first is None else f"{text} (from {number(sign * first)} {_moment(0)})"


def _source_losses(report: Report, sign: int) -> list[str]:
    lines = []
    for key in (key for key in report if key.startswith("val_loss/")):
        first, name = report.get(f"initial_{key}"), one_line(key.removeprefix("val_loss/"))
        change = "" if first is None else f" (from {number(sign * first)})"
        lines.append(f"{'':19}{number(sign * report[key])} on {name}{change}")
    return lines


def _comparison_lines(comparison: dict[str, Any], folder: Path | None) -> list[str]:
    lines = ["a held-out prompt" if comparison["held_out"] else "a prompt that it was trained on"]
    for label in ("prompt", "expected", "before", "after"):
        if (text := comparison[label]) is not None:
            lines.append(f"  {label:<10}{shortened(text)}")
    if folder:
        run = _nearby(folder)
        system = comparison["system"]
        # One that a line cannot hold is left for the user to fill in.
        fits = system and system.isprintable() and len(system) <= LONGEST_SYSTEM_TURN
        turns = [*(["--system", system if fits else "Your system turn"] if system else []), "--prompt"]
        lines.append(f"to try it: {shell.command('generate', '--model', run, *turns, 'Your question')}")
        lines.append(f"to export it: {shell.command('export', run, '--to', f'{run}-export')}")
    return lines


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _time_profile(report: Report) -> list[str]:
    lines, elapsed = ["where the time went"], report["elapsed_s"]
    for phase, seconds in sorted(report["phase_seconds"].items(), key=lambda item: -item[1]):
        if seconds > LEAST_SHARE_SHOWN * elapsed:
            lines.append(f"  {phase:<17}{duration(seconds):>7}  {seconds / elapsed:6.1%}")
    return lines


def _gpu_gain(gpu_share: float, speed_up: float) -> str:
    if not gpu_share:
        return "sharing the work with it is modelled to gain nothing"
    if speed_up > 10:  # The model is made for sizes at which the Neural Engine is worth using.
        return "this model is so small that --device gpu is modelled to be far quicker"
    return f"with --gpu-share auto, steps are modelled to be {speed_up:,.1f} times as quick"


def _moment(step: int) -> str:
    return f"after step {step}" if step else "before training"


def _nearby(path: str | Path) -> str:
    """Gives a path that a command takes for one, from the working directory if it lies there."""
    text = str(Path(path).relative_to(Path.cwd()) if Path(path).is_relative_to(Path.cwd()) else path)
    return f"./{text}" if text.startswith(("-", "~")) else text


class Lines(Callback):
    """About a hundred lines for a run, and one at least every half minute."""

    def on_start(self, run: RunInfo) -> None:
        self.run, self._is_rewarded = run, bool(run.options.reward)
        self._sign = -1 if self._is_rewarded else 1
        self._printed_at = time.monotonic()
        if run.folder and not run.restarted:
            resumed = f", resumed after step {run.steps_done:,}" if run.steps_done else ""
            say(one_line(f"run: {_nearby(run.folder)}{resumed}"))

    def on_step(self, record: Record) -> None:
        self._show_held_out(record)
        step, steps = record["step"], self.run.options.steps
        is_due = step in (1, steps) or step % math.ceil(steps / LINES_IN_A_RUN) == 0
        if is_due or time.monotonic() - self._printed_at >= MOST_SECONDS_BETWEEN_LINES:
            self._printed_at = time.monotonic()
            targets = f"{token_rate(record['target_tokens_per_s'])} target tokens/s  "
            say(
                f"step {step}/{steps}  {step_figures(record)}  {_preference(record)}{_rightness(record)}"
                f"lr {record['lr']:.2e}  "
                f"{token_rate(record['tokens_per_s'])} tokens/s  "
                f"{_rate(record['examples_per_s'])} examples/s  "
                f"{'' if self.run.options.loss in POOLED_LOSSES else targets}"
                f"{duration(seconds_left(record, steps))} left"
            )

    def on_evaluation(self, step: int, val_loss: float) -> None:
        say(f"{validation_name(self._is_rewarded)} {number(self._sign * val_loss)} {_moment(step)}")

    def on_source_losses(self, step: int, losses: dict[str, float]) -> None:
        for name, loss in losses.items():
            say(f"  {number(self._sign * loss)} on {one_line(name)}")

    def _show_held_out(self, record: Record) -> None:
        for each in record.get("val_replies", ()):
            say(shown_reply(each))
        if figures := (ranked := _preference(record, "val_")) or _rightness(record, "val_"):
            # A first step that changed no weight repeats the validation before training.
            step = 0 if record["val_loss"] == record.get("initial_val_loss") else record["step"]
            say(f"held-out {'pairs' if ranked else 'examples'} {_moment(step)}: {figures.strip()}")

    def on_sample(self, step: int, text: str) -> None:
        say(one_line(f"sample {_moment(step)}: {text}"))

    def on_end(self, report: Report) -> None:
        for line in report_lines(report, self.run.folder, self.run.options.profile):
            say(line)

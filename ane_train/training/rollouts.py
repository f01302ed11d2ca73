"""Samples the replies of each step. The GPU writes those of the next step while this one trains."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from threading import Event
from typing import NamedTuple

import numpy as np

from ane_train.data.rows.prompts import Prompt, Prompts
from ane_train.data.rows.shuffle import draw
from ane_train.inference.request import Request
from ane_train.inference.sampling import Sampler
from ane_train.inference.scheduler import Continuation
from ane_train.options import Options
from ane_train.support.long_phases import stop_if_asked, stopping_when
from ane_train.training.learner import Learner

SECONDS_BETWEEN_LOOKS = 0.2


class Reply(NamedTuple):
    """A sampled reply."""

    ids: list[int]
    """They end with the stop token that was drawn, unless the reply was cut off."""
    logprobs: list[float]
    """Each token's, at the temperature and with the weights that it was drawn with."""


class Group(NamedTuple):
    """A prompt, and the replies that were drawn for it."""

    prompt: Prompt
    replies: list[Reply]


class _Drawn(NamedTuple):
    step: int
    replies: list[Reply]


class Rollouts:
    """Draws replies that follow from the seed and the weights alone. Every rank ends up with all of them."""

    def __init__(self) -> None:
        self._drawn = _Drawn(0, [])
        self._writing: Future[None] | None = None

    @contextmanager
    def of_step(self, trainer: Learner, prompts: Prompts, options: Options) -> Iterator[list[Group]]:
        """Gives the groups of the trainer's next step. The block must `wait` before it updates."""
        step, size = trainer.steps_done + 1, options.group_size
        if self._drawn.step != step:
            with trainer.counters.timed_as_one("generate"):
                asked = _continuations(trainer, prompts, options, step)
                trainer.samples.writer(asked)()
            self._drawn = _gathered(trainer, step, asked)
        drawn, own = self._drawn, _prompts_of(trainer, prompts, options, step)
        groups = [Group(each, drawn.replies[n * size : (n + 1) * size]) for n, each in enumerate(own)]
        if not trainer.samples.has_own_unit or step >= options.steps:
            yield groups
            return
        following, is_dropped = _continuations(trainer, prompts, options, step + 1), Event()
        write = trainer.samples.writer(following)

        def work() -> None:
            import mlx.core as mx

            try:
                with stopping_when(is_dropped.is_set):
                    write()
            finally:
                mx.clear_streams()  # Left to the thread's end, this can abort a process that is exiting.

        with ThreadPoolExecutor(1, "sampling") as thread:
            self._writing = writing = thread.submit(work)
            try:
                yield groups
            except BaseException:
                is_dropped.set()
                raise
            finally:
                self._writing = None
        writing.result()
        self._drawn = _gathered(trainer, step + 1, following)

    def wait(self) -> None:
        """Returns when the weights are no longer being read, and raises whatever sampling has."""
        while self._writing and not wait([self._writing], SECONDS_BETWEEN_LOOKS).done:
            stop_if_asked()
        if self._writing:
            self._writing.result()

    def state(self) -> dict[str, np.ndarray]:
        """Gives the last replies, since those drawn ahead came from weights that no checkpoint has."""
        step, replies = self._drawn
        return {
            "rollout_counts": np.array([step, *(len(each.ids) for each in replies)], np.uint32),
            "rollout_ids": np.array([token for each in replies for token in each.ids], np.uint32),
            "rollout_logprobs": np.array([x for each in replies for x in each.logprobs], np.float32),
        }

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        if "rollout_counts" not in state:
            return
        step, *lengths = state["rollout_counts"].tolist()
        ends = np.cumsum(lengths, dtype=int)
        parts = (np.split(state[name], ends)[:-1] for name in ("rollout_ids", "rollout_logprobs"))
        self._drawn = _Drawn(step, [Reply(a.tolist(), b.tolist()) for a, b in zip(*parts, strict=True)])

    def greedy(self, trainer: Learner, prompts: Sequence[Prompt], options: Options) -> list[list[int]]:
        """Gives the likeliest reply to each prompt."""
        return [each.written for each in self.finish(trainer, greedy_continuations(prompts, options))]

    def finish(self, trainer: Learner, asked: list[Continuation]) -> list[Continuation]:
        """Writes these, and leaves later steps as they would have been."""
        if asked:
            trainer.samples.writer(asked)()
        return asked


def greedy_continuations(prompts: Sequence[Prompt], options: Options) -> list[Continuation]:
    return [
        Continuation(each.ids, _room(each, options), Sampler(Request()), keeps_stop=True) for each in prompts
    ]


def held_out_continuations(prompts: Sequence[Prompt], options: Options) -> list[Continuation]:
    """Gives a sampled reply to each prompt, whose draws are the same for every model and every run."""
    requests = (Request(temperature=options.temperature, seed=number) for number in range(len(prompts)))
    return [
        Continuation(each.ids, _room(each, options), Sampler(request), keeps_stop=True)
        for each, request in zip(prompts, requests, strict=True)
    ]


def _room(prompt: Prompt, options: Options) -> int:
    assert options.max_tokens
    return min(options.max_tokens, options.seq_len + 1 - len(prompt.ids))


def _prompts_of(trainer: Learner, prompts: Prompts, options: Options, step: int) -> list[Prompt]:
    count = options.prompts_per_step * trainer.ranks.size
    return prompts.training((step - 1) * count, count)


def _continuations(trainer: Learner, prompts: Prompts, options: Options, step: int) -> list[Continuation]:
    """Gives the replies that this rank is to write."""
    first, asked = trainer.ranks.rank * options.prompts_per_step, []
    for number, prompt in enumerate(_prompts_of(trainer, prompts, options, step)):
        for member in range(options.group_size if first <= number < first + options.prompts_per_step else 0):
            seed = draw(options.seed, step, number, member) % 2**32
            sampler = Sampler(Request(temperature=options.temperature, seed=seed))
            each = Continuation(prompt.ids, _room(prompt, options), sampler, logprobs=[], keeps_stop=True)
            each.logprob_temperature = options.temperature
            asked.append(each)
    return asked


def _gathered(trainer: Learner, step: int, written: list[Continuation]) -> _Drawn:
    own = [(each.written, np.array(each.logprobs, np.float32).tolist()) for each in written]
    return _Drawn(step, [Reply(*each) for share in trainer.ranks.gather(own) for each in share])

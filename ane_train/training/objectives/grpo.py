"""Group relative policy optimization (Shao et al., 2024), with the defaults of TRL's GRPOTrainer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from ane_train.data import Batch, Dataset
from ane_train.data.rows.prompts import Prompt, Prompts
from ane_train.data.rows.replies import Written
from ane_train.options import Options
from ane_train.runtime.batch import as_array, for_each_target
from ane_train.support.errors import Error
from ane_train.training.learner import Learner
from ane_train.training.losses import Loss, Score
from ane_train.training.objectives.base import Arrays, Scorer, name_with_beta
from ane_train.training.objectives.sampled import SAMPLING_OPTIONS, Lesson, SampledObjective, own_batches
from ane_train.training.rewards.built_in import EXACT_MATCH
from ane_train.training.rewards.judge import Judge, Verdict, mean_metrics, score_of
from ane_train.training.rollouts import Group

EPSILON = 0.2
"""A token whose probability has moved by this share since it was drawn is pushed no further that way."""
LEAST_SPREAD = 1e-4
PATIENT_GROUPS = 64
"""After so many groups in a row with equal rewards, a run stops."""

_REFERENCE = "reference/"


class Grpo(SampledObjective):
    """Makes the replies likelier that earn more than the others to the same prompt.

    With a `beta`, it is held near the model as it found it.
    """

    chosen_by = "reward"
    own_options = ("beta", "reward", "reward_weights", *SAMPLING_OPTIONS)
    batch_arrays = ("advantages", "old_logprobs", "reference")
    cross_entropy = "entropy"

    def __init__(self, scorer: Scorer, options: Options) -> None:
        super().__init__(scorer, options)
        model = scorer.model
        self._reference: Arrays = {}
        """The trained tensors at the start. It is empty where the reference is the frozen base."""
        if options.beta and (not model.adapter or model.adapter.changes_outputs):
            self._reference = {name: each.copy() for name, each in model.trainable().arrays.items()}
        self._equal_groups = 0
        self._has_differed = False
        self._last: list[Verdict] = []

    @classmethod
    def describe(cls, options: Options) -> str:
        return name_with_beta(options)

    @classmethod
    def rate_share(cls, has_adapter: bool) -> float:
        return 0.3 if has_adapter else 0.1

    def loss(self, batch: Batch) -> Loss:
        if self.options.beta and "reference" not in batch.arrays:
            (batch,) = self._with_reference([batch])
        return GrpoLoss(batch, self.options.beta)

    def begin(self, dataset: Dataset, options: Options) -> None:
        self._judge = Judge(options)
        self._judge.check(Prompts(dataset.training + dataset.validation))
        self._steps_in_epoch = Prompts(dataset.training).per_epoch / options.prompts_per_step
        if self._equal_groups >= PATIENT_GROUPS:  # The user has resumed it all the same.
            self._equal_groups = 0

    def take_step(self, trainer: Learner, prompts: Prompts, options: Options) -> list[Group]:
        groups = super().take_step(trainer, prompts, options)
        for differs in map(any, advantages(self._last, options.group_size)):
            self._equal_groups = 0 if differs else self._equal_groups + 1
            self._has_differed |= differs
        return groups

    def lesson(self, trainer: Learner, groups: list[Group], options: Options) -> Lesson:
        drawn = [(group.prompt, reply) for group in groups for reply in group.replies]
        prompts, replies = [prompt for prompt, _ in drawn], [reply.ids for _, reply in drawn]
        with trainer.counters.timed("reward"):
            self._last = self._verdicts(trainer, prompts, lambda own: replies[own])
        by_group, learnt = advantages(self._last, options.group_size), []
        for (prompt, reply), advantage in zip(drawn, by_group.ravel(), strict=True):
            arrays = {"advantages": [advantage] * len(reply.ids)}
            if trainer.samples.is_on_gpu:  # It is an update behind, or at least rounds differently.
                arrays["old_logprobs"] = reply.logprobs
            if advantage or options.beta:
                learnt.append(Written(prompt.ids, reply.ids, arrays))
        batches = own_batches(trainer, learnt)
        if options.beta:
            if not trainer.model.adapter:
                self.rollouts.wait()  # The reference takes the place of the weights that it reads.
            batches = self._with_reference(batches)
        count = sum(map(len, replies))
        metrics = mean_metrics(self._last) | {
            "equal_groups": float(1 - by_group.any(axis=1).mean()),
            "entropy": -sum(sum(reply.logprobs) for _, reply in drawn) / count,
        }
        return Lesson(batches, count, metrics)

    def held_out_score(self, trainer: Learner, prompts: Sequence[Prompt], options: Options) -> Score:
        verdicts = self._verdicts(
            trainer, prompts, lambda own: self.rollouts.greedy(trainer, prompts[own], options)
        )
        return score_of(verdicts, prompts)

    def dead_end(self, options: Options, is_last_step: bool) -> str | None:
        if self._equal_groups < PATIENT_GROUPS and (self._has_differed or not is_last_step):
            return None
        problem = f"for the last {self._equal_groups} prompts, all replies to a prompt had the same reward"
        if self._has_differed:
            return f"{problem}, so there is nothing more to learn from"
        raise Error(f"{problem}, so there is nothing to learn from. {_why_equal(self._last, options)}")

    def state(self) -> Arrays:
        counts = np.array([self._equal_groups, self._has_differed], np.uint32)
        reference = {_REFERENCE + name: each for name, each in self._reference.items()}
        return {**super().state(), **reference, "equal_groups": counts}

    def restore(self, state: Arrays) -> None:
        super().restore(state)
        self._equal_groups, has_differed = state["equal_groups"].tolist()
        self._has_differed = bool(has_differed)
        stored = {name: each for name, each in state.items() if name.startswith(_REFERENCE)}
        self._reference = {name.removeprefix(_REFERENCE): np.array(each) for name, each in stored.items()}

    def _verdicts(
        self, trainer: Learner, prompts: Sequence[Prompt], replies_of: Callable[[slice], list[list[int]]]
    ) -> list[Verdict]:
        """Has each rank score its own slice of the replies, and gives the verdicts of all."""
        ranks = trainer.ranks
        own = slice(len(prompts) * ranks.rank // ranks.size, len(prompts) * (ranks.rank + 1) // ranks.size)
        epoch = trainer.steps_done * ranks.size / self._steps_in_epoch
        found = self._judge.verdicts(
            prompts[own], replies_of(own), trainer.samples.tokenizer, trainer.steps_done, epoch
        )
        return [each for share in ranks.gather(found) for each in share]

    def _with_reference(self, batches: list[Batch]) -> list[Batch]:
        if self.scorer.model.adapter:
            found = [self.scorer.logprobs_with(batch, self._reference or None) for batch in batches]
        else:
            with self._first_weights():
                found = [self.scorer.logprobs(batch) for batch in batches]
        return [
            replace(batch, arrays={**batch.arrays, "reference": logprobs})
            for batch, logprobs in zip(batches, found, strict=True)
        ]

    @contextmanager
    def _first_weights(self) -> Iterator[None]:
        """Exchanges every weight with the reference's for a while, which needs no third copy."""

        def exchange() -> None:
            for name, now in self.scorer.model.trainable().arrays.items():
                now[:], self._reference[name][:] = self._reference[name], now.copy()
            self.scorer.model.revision += 1

        exchange()
        try:
            yield
        finally:
            exchange()


class GrpoLoss(Loss):
    """Takes the mean over the targets, so that a long reply's tokens count as much as a short one's.

    The batch brings `advantages`, and may bring the `old_logprobs` with which its targets were drawn.
    """

    usual_weight = 1.0

    def __init__(self, batch: Batch, beta: float) -> None:
        super().__init__(batch)
        if "advantages" not in batch.arrays:
            raise Error("GRPO needs a Batch with advantages, one for each row or for each target")
        arrays = dict(batch.arrays)
        if (given := as_array("advantages", arrays["advantages"])).shape == (len(batch.tokens),):
            arrays["advantages"] = np.broadcast_to(given[:, None], batch.full_mask.shape)
        self._beta = beta
        self._own = {
            name: for_each_target(name, each, batch.tokens)[batch.full_mask].astype(np.float64)
            for name, each in arrays.items()
        }
        if wrong := [name for name, each in self._own.items() if not np.isfinite(each).all()]:
            raise Error(f"{wrong[0]} must hold finite numbers")

    @property
    def count(self) -> int:
        return self.batch.targets

    def weights(self, logprobs: Callable[[], np.ndarray]) -> np.ndarray:
        weights, mask = np.zeros(self.batch.full_mask.shape), self.batch.full_mask
        if not self._beta and "old_logprobs" not in self._own:
            weights[mask] = self._own["advantages"]
            return weights
        ratio, is_clipped = self._ratio(own := logprobs()[mask])
        weights[mask] = ratio * self._own["advantages"] * ~is_clipped
        if self._beta:
            weights[mask] += self._beta * ratio * (self._own["reference"] - own)
        return weights

    def total(self, logprobs: np.ndarray) -> float:
        ratio, is_clipped = self._ratio(own := logprobs[self.batch.full_mask])
        gains = np.where(is_clipped, ratio.clip(1 - EPSILON, 1 + EPSILON), ratio) * self._own["advantages"]
        return float(-gains.sum() + (self._beta * self._divergence(own, ratio) if self._beta else 0.0))

    def metrics(self, logprobs: np.ndarray) -> dict[str, float]:
        ratio, is_clipped = self._ratio(own := logprobs[self.batch.full_mask])
        metrics = {"clipped": float(is_clipped.sum())} if "old_logprobs" in self._own else {}
        return metrics | ({"kl": self._divergence(own, ratio)} if self._beta else {})

    def _ratio(self, logprobs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gives each target's importance ratio, and whether clipping leaves it no gradient."""
        ratio, advantages = (
            np.exp(logprobs - self._own.get("old_logprobs", logprobs)),
            self._own["advantages"],
        )
        return ratio, np.where(advantages > 0, ratio > 1 + EPSILON, (ratio < 1 - EPSILON) & (advantages < 0))

    def _divergence(self, logprobs: np.ndarray, ratio: np.ndarray) -> float:
        """Sums Schulman's estimate of the KL divergence, weighted so that its gradient is unbiased too."""
        gap = self._own["reference"] - logprobs
        return float((ratio * (np.expm1(gap) - gap)).sum())


def advantages(verdicts: Sequence[Verdict], group_size: int) -> np.ndarray:
    """Gives each reward's distance from its group's mean in standard deviations, as [groups, group_size]."""
    rewards = np.array([each["reward"] for each in verdicts], float).reshape(-1, group_size)
    found = np.zeros_like(rewards)
    for group, own in zip(rewards, found, strict=True):
        scored = group[is_scored := ~np.isnan(group)]
        if len(scored) and scored.min() < scored.max():
            own[is_scored] = (scored - scored.mean()) / (scored.std(ddof=1) + LEAST_SPREAD)
    return found


def _why_equal(verdicts: list[Verdict], options: Options) -> str:
    last, cut_off = verdicts[-1]["shown"], mean_metrics(verdicts)["cut_off"]
    example = f"To {last['prompt']!r} the model replied {last['reply']!r}, which earned {last['reward']}"
    advice = (
        "If it never earns the reward, give credit for coming near, or first fine-tune it on a few examples; "
        "if it always does, it needs harder prompts"
    )
    if options.reward == (EXACT_MATCH,):
        advice = f"exact-match wants the answer and nothing else; final-number allows words. {advice}"
    elif cut_off > 0.5:
        advice = f"{cut_off:.0%} of the replies were cut off at --max-tokens {options.max_tokens}. {advice}"
    return f"{example}. {advice}"

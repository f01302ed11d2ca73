"""Finds choices whose programs pass the self-test: first other forms, then safer plans."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

from ane_train.autotune.gpu_takeover import NO_TAKEOVER, takeover_flags
from ane_train.autotune.job import Job
from ane_train.device import TransientError
from ane_train.kernels import Kernel, Plan, Scale
from ane_train.kernels.choices import as_flags, is_auto, with_defaults
from ane_train.kernels.forms import AVOIDABLE, FORMS, Form, forms_of
from ane_train.options import Options
from ane_train.selftest import FormSearch, SelfTestError, Verifier
from ane_train.selftest.form_search import spellings_of, without
from ane_train.support import shell
from ane_train.support.errors import DeviceError, Error

SAFER: dict[str, tuple[Any, ...]] = {
    "activation": ("exp", "sigmoid"),
    "weights": ("separate", "packed"),
    "plan": ("fused", "classic"),
}
"""Best first. The activation changes last, because it alone costs accuracy."""

SIGMOID_COST = "The hardware's sigmoid is a coarse table, so a pretrained model's gradients are less accurate"

SEARCH_SHARE = 0.6
"""The share of the compile budget for finding guilty forms. The rest is for the programs that train."""

ELSEWHERE = "the self-test failed in another process of this run"


def failure(job: Job, verifier: Verifier, options: Options) -> Error | None:
    """Gives the reason why these choices cannot be used on one of the ranks, or None."""
    found: Error | None = None
    try:
        verifier.require(job.structures(options))
    except Error as error:
        found = error
    return (found or DeviceError(ELSEWHERE)) if on_any_rank(job, found) else None


def first_that_passes(job: Job, verifier: Verifier, asked: Options) -> tuple[Options, list[str]]:
    """Gives the best choices that are right on this machine, and notices if they are not the usual ones."""
    usual = with_defaults(asked)
    fixed = {"weights"} if asked.quantize != "none" or asked.lanes == 2 else set()
    free = [name for name in SAFER if is_auto(asked, name) and name not in fixed]
    mender, allowed = _Mender(job, verifier, usual, free), list(_variations(usual, free))
    first_problem: Error | None = None
    for start in [*allowed, *(each.replace(avoid=AVOIDABLE) for each in _safest(allowed))]:
        options, problem = mender.mend(start)
        if problem is None:
            safer = [_notice(str(first_problem), start, usual)] if first_problem is not None else []
            return options, safer + mender.notices(options, usual)
        first_problem = first_problem or problem
    raise SelfTestError(f"{first_problem}\n{_advice(job, verifier, mender.with_known(usual), allowed)}")


def fallbacks_for(kernel: Kernel | None, options: Options, asked: Options) -> Iterator[Options]:
    """Yields ever safer options in place of some whose programs pass the self-test and still go wrong.

    The first each do without one form of the kernel at fault, if that is known.
    """
    must_stay = options.quantize != "none" or options.lanes == 2 or options.offload == "on"
    fixed = {"weights"} if must_stay else set()
    free = [name for name in SAFER if is_auto(asked, name) and name not in fixed]
    forms = [form for form in forms_of(spellings_of(kernel)) if form.fallback] if kernel else []
    on_host = options.replace(**{n: 0.0 for n in ("dw_share", "classifier_share") if is_auto(asked, n)})
    plans = list(_variations(on_host, free))
    candidates = [
        *(without(options, [form]) for form in forms if not form.choice),
        *plans,
        *(each.replace(avoid=AVOIDABLE) for each in _safest(plans)),
    ]
    return (each for each in dict.fromkeys(candidates) if each != options)


class _Mender:
    """Swaps the forms that fail. Each rank looks for them by itself, and all swap what any has found."""

    def __init__(self, job: Job, verifier: Verifier, usual: Options, free: list[str]) -> None:
        self._job = job
        self._verifier = verifier
        self._free = free
        allowance = int(SEARCH_SHARE * job.compile_allowance(usual))
        self._search = FormSearch(job.device, allowance)
        self._known = self._search.remembered() if job.device.name == "ane" else {}

    def mend(self, options: Options) -> tuple[Options, Error | None]:
        """Gives the options with fallbacks, and the problem that is left, if any."""
        while True:
            forms, problem = self._agreed(self._recalled(options), options), None
            if not forms:
                self._verifier.release(keep=self._job.structures(options))
                if (problem := failure(self._job, self._verifier, options)) is None:
                    return options, None
                forms = self._agreed(self._investigated(options), options)
            if not forms:
                return options, problem
            options = without(options, forms)

    def notices(self, chosen: Options, usual: Options) -> list[str]:
        """Gives a notice for each guilty form that the chosen options do without."""
        bare = usual.replace(avoid=())
        return [
            _notice(f"{problem}\nIt is traced to the form {form}", without(bare, [form]), bare)
            for form, problem in self._known.items()
            if _does_without(chosen, form) and not _does_without(usual, form)
        ]

    def with_known(self, options: Options) -> Options:
        """Gives the same choices, but without the forms that any rank knows to fail."""
        return without(options, self._agreed([form for form in self._known if not form.choice], options))

    def _recalled(self, options: Options) -> list[Form]:
        """Lists the forms that are known to fail, and that a program not yet tested would use.

        One that has passed keeps its forms, so that a resumed run goes on as it was.
        """
        known = [form for form in self._known if self._is_free(form)]
        untested = self._verifier.untested(self._job.structures(options)) if known else []
        emitted = forms_of(set().union(*(spellings_of(*each) for each in untested)))
        return [form for form in known if form in emitted]

    def _investigated(self, options: Options) -> list[Form]:
        failed = [each[0] for each in self._job.structures(options) if self._verifier.has_failed(each)]
        verdicts, interruption = {}, None
        try:
            if failed:
                verdicts = self._search.find(failed[0], partial(self._may_swap, options, failed[0]))
        except TransientError as error:
            interruption = error
        on_any_rank(self._job, interruption)
        self._known |= verdicts
        return list(verdicts)

    def _agreed(self, own: list[Form], options: Options) -> list[Form]:
        """Pools the failing forms of all ranks, and gives those that the options still use."""
        found = self._job.largest(*(form in own for form in FORMS.values()))
        forms = list(itertools.compress(FORMS.values(), found))
        self._known = dict.fromkeys(forms, ELSEWHERE) | self._known
        return [form for form in forms if not _does_without(options, form)]

    def _is_free(self, form: Form) -> bool:
        return not form.choice or form.choice[0] in self._free

    def _may_swap(self, options: Options, kernel: Kernel, form: Form) -> bool:
        """Says whether the search may replace this form in this kernel.

        `classic` takes the activation's backward to the host, which costs less than the coarse sigmoid.
        """
        if not self._is_free(form):
            return False
        if form.name != "exp" or "plan" not in self._free or options.plan != "fused":
            return True
        if any(slot.operand.scale is Scale.LOSS for slot in kernel.outputs.slots.values()):
            return False
        # A fused forward also makes the activation's slope, which may be all that fails.
        plain = Plan(self._job.spec(options.replace(plan="classic"))).kernels.get(kernel.name)
        return not (plain and form in forms_of(spellings_of(plain)) and self._search.passes(plain))


def _does_without(options: Options, form: Form) -> bool:
    return getattr(options, form.choice[0]) == form.choice[1] if form.choice else form.name in options.avoid


def on_any_rank(job: Job, error: Error | None) -> bool:
    """Says whether any rank has an error, and raises on all of them if one's is transient."""
    failed, is_passing = job.largest(error is not None, isinstance(error, TransientError))
    if is_passing:  # It says nothing against any choice, so no other is taken and remembered for it.
        raise error or TransientError("the Neural Engine failed in another process of this run")
    return bool(failed)


def _notice(problem: str, options: Options, before: Options) -> str:
    cost = f". {SIGMOID_COST}" if options.activation != before.activation else ""
    return f"{problem}\nUsing {as_flags(options, before)} instead{cost}"


def _safest(allowed: list[Options]) -> list[Options]:
    """Gives the safest of the allowed options for each activation, which is the last one listed."""
    return list({options.activation: options for options in allowed}.values())


def _advice(job: Job, verifier: Verifier, usual: Options, failed: list[Options]) -> str:
    on_host = usual.replace(dw_share=0.0, classifier_share=0.0, lanes=1)
    bases = [on_host, on_host.replace(quantize="none")]
    for options in dict.fromkeys(options for base in bases for options in _variations(base, list(SAFER))):
        valid = options.quantize == "none" or options.weights == usual.weights
        if valid and options not in failed and failure(job, verifier, options) is None:
            return f"It passes with {as_flags(options, usual)}"
    instead = f"{flags} runs on the GPU" if (flags := takeover_flags(job.budget, usual)) else NO_TAKEOVER
    return f"No other choice passes either. {instead}. `{shell.command('doctor')}` writes a report for a bug"


def _variations(options: Options, names: list[str]) -> Iterator[Options]:
    """Yields the options themselves, then ever safer ones."""
    values = [dict.fromkeys((getattr(options, name), *SAFER[name])) for name in names]
    for combination in itertools.product(*values):
        yield options.replace(**dict(zip(names, combination, strict=True)))

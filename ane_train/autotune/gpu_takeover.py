"""Says whether the GPU could take over a job at which the Neural Engine has failed, and with which flags."""

from __future__ import annotations

from ane_train.autotune.memory import Budget
from ane_train.options import Options

NO_TAKEOVER = "The GPU cannot take over, because it holds all weights and this machine has too little memory"


def takeover_flags(budget: Budget, asked: Options) -> str | None:
    """Gives the flags that move the job to the GPU, or None if memory is too small for all its weights."""
    on_gpu = asked.replace(device="gpu", offload="off").in_pieces()
    if not budget.estimate(budget.choose(on_gpu)).fits:
        return None
    return "--device gpu --offload off" if asked.offload == "on" else "--device gpu"

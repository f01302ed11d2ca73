"""The transformer's stages as MIL graphs, and the plans that group them into programs."""

from ane_train.kernels.kernel import Kernel, make_kernels
from ane_train.kernels.plans import GradientTerm, Plan, classifier_kernels
from ane_train.kernels.ports import Role, Slot
from ane_train.kernels.recipe import ATTENTION, BLOCKS, FFN, PROJECTIONS, Block, Recipe, parameter_name

__all__ = [
    "ATTENTION",
    "BLOCKS",
    "FFN",
    "PROJECTIONS",
    "Block",
    "GradientTerm",
    "Kernel",
    "Plan",
    "Recipe",
    "Role",
    "Slot",
    "classifier_kernels",
    "make_kernels",
    "parameter_name",
]

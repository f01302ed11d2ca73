"""A transformer's configuration, weights and adapter. Nothing here knows a device."""

from ane_train.model.adapter import Adapter
from ane_train.model.config import PROJECTION_PATHS, ModelConfig
from ane_train.model.model import Model
from ane_train.model.parameters import FlatParameters
from ane_train.model.presets import PRESETS
from ane_train.model.rope import RopeScaling

__all__ = ["PRESETS", "PROJECTION_PATHS", "Adapter", "FlatParameters", "Model", "ModelConfig", "RopeScaling"]

"""config.json, as transformers 4 and 5 write it. Each architecture knows its own keys."""

from typing import Any

from ane_train.errors import Error
from ane_train.model import ModelConfig
from ane_train.model.architectures import ARCHITECTURES


def parse_config(settings: dict[str, Any]) -> ModelConfig:
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        named = f" ({settings['architectures']!s:.80})" if settings.get("architectures") else ""
        raise Error(
            f"model_type {model_type!r:.60}{named} is not implemented; "
            f"the types that are: {', '.join(ARCHITECTURES)}"
        )
    if settings.get("auto_map"):
        raise Error("auto_map: the model asks for code of its own, which is never run")
    architecture = ARCHITECTURES[model_type]
    config = ModelConfig(**architecture.read({**architecture.defaults, **settings}))
    config.parameters()
    return config


def model_type_of(config: ModelConfig) -> str:
    """The transformers architecture with this model's mathematics."""
    if not config.architecture.describes(config):
        raise Error("no transformers architecture has both Q, K and V biases and Q and K norms")
    return config.architecture.model_type


def config_settings(config: ModelConfig) -> dict[str, Any]:
    written = ARCHITECTURES[model_type_of(config)].write(config)
    return written | {"dtype": "float32", "torch_dtype": "float32"}

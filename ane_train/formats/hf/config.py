"""config.json, as transformers 4 and 5 write it. Each architecture knows its own keys."""

from typing import Any

from ane_train.formats.hf.classifier_config import is_classifier, pooling_settings, read_pooling
from ane_train.model import ModelConfig
from ane_train.model.architectures import ARCHITECTURES, ENCODERS, FAMILIES
from ane_train.model.pooling import Pooling
from ane_train.support.errors import Error

# Each wrapper's text model, unless its text_config names another.
_WRAPPERS = {each.wrapped_in: each.model_type for each in reversed(ARCHITECTURES.values()) if each.wrapped_in}
_WRAPPERS |= {outer: text for each in ARCHITECTURES.values() for outer, text in each.other_wrappers.items()}
_ALIASES = {alias: each.model_type for each in ARCHITECTURES.values() for alias in each.aliases}


def wraps_text_model(settings: dict[str, Any]) -> bool:
    """Whether the checkpoint holds a text model beside towers for images or sound."""
    return str(settings.get("model_type")) in _WRAPPERS


def _text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(text := settings.get("text_config") or {}, dict):
        raise Error("text_config must be an object")
    outer = {name: settings[name] for name in ("tie_word_embeddings", "auto_map") if name in settings}
    return {"model_type": _WRAPPERS[settings["model_type"]]} | text | outer


def parse_config(settings: dict[str, Any]) -> ModelConfig:
    if wraps_text_model(settings):
        settings = _text_settings(settings)
    model_type = _ALIASES.get(str(settings.get("model_type")), settings.get("model_type"))
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        named = f" ({settings['architectures']!s:.80})" if settings.get("architectures") else ""
        raise Error(
            f"model_type {model_type!r:.60}{named} is not implemented; "
            f"the types that are: {', '.join([*ARCHITECTURES, *_ALIASES, *_WRAPPERS])}, "
            f"and for classes or vectors also the encoders {', '.join(ENCODERS)}"
        )
    architecture = FAMILIES[model_type]
    _refuse_own_code(settings.get("auto_map"), architecture.known_code)
    settings, pooling = architecture.with_defaults(settings), None
    if is_classifier(settings):
        settings, pooling = settings | {"architectures": None}, read_pooling(architecture, settings)
    elif settings.get("architectures") == [architecture.bare_class]:
        settings, pooling = settings | {"architectures": None}, Pooling("mean")
    fields = architecture.read(settings)
    fields["pooling"] = pooling or fields.get("pooling")
    config = ModelConfig(**fields)
    config.parameters()
    return config


def _refuse_own_code(auto_map: Any, known: tuple[str, ...]) -> None:
    """Refuses a model that asks for code of its own. An entry may begin with its repository and `--`."""
    if known and isinstance(auto_map, dict):
        named = (auto_map[key] for key in ("AutoConfig", "AutoModelForCausalLM") if key in auto_map)
        auto_map = [entry for entry in named if str(entry).rpartition("--")[2] not in known]
    if auto_map:
        raise Error("auto_map: the model asks for code of its own, which is never run")


def model_type_of(config: ModelConfig) -> str:
    """Gives the transformers architecture with this model's mathematics."""
    if not config.architecture.describes(config):
        raise Error("no transformers architecture has both Q, K and V biases and Q and K norms")
    return config.architecture.model_type


def config_settings(config: ModelConfig) -> dict[str, Any]:
    written = FAMILIES[model_type_of(config)].write(config)
    if config.pooling:
        written |= pooling_settings(config.architecture, config.pooling)
    return written | {"dtype": "float32", "torch_dtype": "float32"}

"""The entries of config.json that describe the head of a class such as LlamaForSequenceClassification."""

from __future__ import annotations

from typing import Any

from ane_train.model.architectures import Architecture
from ane_train.model.pooling import Answer, Pooling
from ane_train.support.checks import integer
from ane_train.support.errors import Error

_MOST_LABELS = 1 << 20
_SEVERAL = "multi_label_classification"
_IDENTITY = "torch.nn.modules.linear.Identity"
_OLDER_ACTIVATION_KEY = "sbert_ce_default_activation_function"
_PROBLEM_TYPES: dict[Answer, str] = {
    "class": "single_label_classification",
    "classes": _SEVERAL,
    "number": "regression",
    "probability": _SEVERAL,
}


def is_classifier(settings: dict[str, Any]) -> bool:
    named = settings.get("architectures")
    return isinstance(named, list) and len(named) == 1 and str(named[0]).endswith("ForSequenceClassification")


def read_pooling(architecture: Architecture, settings: dict[str, Any]) -> Pooling:
    """Reads the head as transformers does, for which a single output is a number and two are the default."""
    names = settings.get("id2label")
    if names is None:
        count = integer(1, _MOST_LABELS).check("num_labels", settings.get("num_labels", 2))
        names = {str(index): f"LABEL_{index}" for index in range(count)}
    if not isinstance(names, dict) or not names or set(names) != set(map(str, range(len(names)))):
        raise Error("id2label must give a name for each class, by its number from 0")
    labels, problem = (
        tuple(str(names[str(index)]) for index in range(len(names))),
        settings.get("problem_type"),
    )
    answer: Answer
    if problem == _SEVERAL:
        answer = "classes" if len(labels) > 1 else "probability"
    else:
        answer = "number" if problem == "regression" or len(labels) == 1 else "class"
    return Pooling(architecture.classifier_token(settings), answer, labels)


def pooling_settings(architecture: Architecture, pooling: Pooling) -> dict[str, Any]:
    """Gives the entries with which transformers builds this head."""
    if pooling.answer == "embedding":
        return {"architectures": [architecture.bare_class]}
    settings: dict[str, Any] = {
        "architectures": [architecture.classifier_class],
        "problem_type": _PROBLEM_TYPES[pooling.answer],
        "id2label": {str(index): label for index, label in enumerate(pooling.labels)},
        "label2id": {label: index for index, label in enumerate(pooling.labels)},
    }
    if pooling.answer == "number":  # or CrossEncoder would put a single output through a sigmoid
        settings |= {"sentence_transformers": {"activation_fn": _IDENTITY}, _OLDER_ACTIVATION_KEY: _IDENTITY}
    return settings

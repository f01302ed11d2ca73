"""The families of models, one in each file. docs/internals/extending.md shows how to add one."""

from collections import ChainMap

from ane_train.model.architectures.base import Architecture
from ane_train.model.architectures.bert import Bert, Roberta, XlmRoberta
from ane_train.model.architectures.gemma3 import Gemma3
from ane_train.model.architectures.gemma4 import Gemma4
from ane_train.model.architectures.gpt2 import GPT2
from ane_train.model.architectures.granite import Granite
from ane_train.model.architectures.lfm2 import LFM2
from ane_train.model.architectures.llama import Llama
from ane_train.model.architectures.ministral3 import Ministral3
from ane_train.model.architectures.mistral import Mistral
from ane_train.model.architectures.modernbert import ModernBert
from ane_train.model.architectures.olmo import Olmo2, Olmo3
from ane_train.model.architectures.phi3 import Phi3
from ane_train.model.architectures.qwen2 import Qwen2
from ane_train.model.architectures.qwen3 import Qwen3
from ane_train.model.architectures.qwen3_5 import Qwen35
from ane_train.model.architectures.qwen3_5_moe import Qwen35Moe
from ane_train.model.architectures.qwen3_moe import Qwen3Moe
from ane_train.model.architectures.smollm3 import SmolLM3
from ane_train.model.hyperparameters import Hyperparameters

__all__ = ["ARCHITECTURES", "ENCODERS", "FAMILIES", "Architecture", "architecture_of"]

ARCHITECTURES: dict[str, Architecture] = {
    each.model_type: each()
    for each in (
        Llama,
        Qwen2,
        Qwen3,
        Qwen35,
        Gemma3,
        Gemma4,
        Mistral,
        Ministral3,
        SmolLM3,
        Phi3,
        GPT2,
        Granite,
        Olmo2,
        Olmo3,
        LFM2,
        Qwen3Moe,
        Qwen35Moe,
    )
}
"""The decoders, which write text unless they are given a pooled head."""

ENCODERS: dict[str, Architecture] = {
    each.model_type: each() for each in (Bert, Roberta, XlmRoberta, ModernBert)
}

FAMILIES = ChainMap(ENCODERS, ARCHITECTURES)


def architecture_of(c: Hyperparameters) -> Architecture:
    """The one that `model_type` names, unless a switch that was set in Python makes it a relative of that."""
    named = FAMILIES.get(c.model_type, ARCHITECTURES[Llama.model_type])
    relatives = (ARCHITECTURES[each.model_type] for each in (Llama, Qwen2, Qwen3))
    return next((each for each in (named, *relatives) if each.describes(c)), named)

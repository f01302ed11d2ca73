"""Small transformers models that break every symmetry a wrong implementation could hide behind."""

import copy
import re

import torch
import transformers

import ane_train
from ane_train.model.architectures import ARCHITECTURES

KINDS = (*ARCHITECTURES, "llama3")
"""A new architecture is tested by being added."""

UNLIKE_KINDS = ("llama3", "qwen2", "qwen3", "gemma3_text")
"""For tests with many cases of their own, which test_families.py repeats in part for the rest."""

UNALIGNED = {"hidden_size": 72, "intermediate_size": 172, "head_dim": 12, "vocab_size": 301}
"""Sizes that the kernels must pad."""

_SHAPE = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 320,
    "max_position_embeddings": 2048,
    "pad_token_id": None,  # or transformers drops that token's part of the embedding's gradient
}
# The short original context puts frequencies in all three of Llama 3's bands within a few dozen tokens.
_LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_SETTINGS = {
    "llama3": {"rope_theta": 5e5, "rope_scaling": _LLAMA3_SCALING, "tie_word_embeddings": True},
    **{kind: architecture.example for kind, architecture in ARCHITECTURES.items()},
}

transformers.utils.logging.disable_progress_bar()


def random_reference(kind="llama", seed=0, **config_overrides):
    """An fp32 model with uneven norm weights and biases."""
    settings = copy.deepcopy(
        _SHAPE | _SETTINGS.get(kind, {}) | config_overrides
    )  # transformers writes into it
    if types := settings.get("layer_types"):
        settings["layer_types"] = [types[i % len(types)] for i in range(settings["num_hidden_layers"])]
    if settings.get("hidden_size_per_layer_input"):
        settings["vocab_size_per_layer_input"] = settings["vocab_size"]
    config = transformers.AutoConfig.for_model("llama" if kind == "llama3" else kind, **settings)
    reference = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    random = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in reference.named_parameters():
            if re.search(r"norm|ln_.\.weight", name):
                parameter.uniform_(float(parameter[0]) - 0.5, float(parameter[0]) + 0.5, generator=random)
                if kind.startswith("gemma4") and "q_norm" in name:  # Its weights hold the scores' scale.
                    parameter *= len(parameter) ** -0.5
            elif name.endswith("A_log"):  # From a memory of a hundred tokens to one of hardly any.
                parameter.copy_(torch.linspace(-4, 1, len(parameter)))
            elif name.endswith(("router.scale", "per_expert_scale")):
                parameter.uniform_(0.5, 1.5, generator=random)
                parameter *= len(parameter) ** 0.5 if name.endswith("router.scale") else 1
            elif name.endswith("bias"):
                parameter.normal_(0, 0.2, generator=random)
            else:
                parameter.normal_(
                    0, 0.7 * parameter.shape[-1 if "experts" in name else 1] ** -0.5, generator=random
                )
                if "wpe" in name:  # or the biases would drown the positions, and the text would be one token
                    parameter *= 8
        for name, buffer in reference.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.2, generator=random)
    return reference.float().eval()


def load_reference(reference, folder):
    reference.save_pretrained(folder)
    return ane_train.load(folder)


def reference_logits(reference, tokens):
    with torch.no_grad():
        return reference(torch.as_tensor(tokens, dtype=torch.long)).logits.numpy()


def saved_logits(folder, tokens):
    """The logits that transformers computes from a saved folder, which must load with nothing left over."""
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return reference_logits(loaded, tokens)

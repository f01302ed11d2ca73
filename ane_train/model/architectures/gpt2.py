"""GPT-2: LayerNorm, learned positions, a bias on every projection, plain GELU, and weights as [in, out]."""

from __future__ import annotations

import dataclasses
import re
from functools import partial
from typing import Any, ClassVar

import numpy as np

from ane_train.model.architectures.base import Architecture
from ane_train.model.architectures.settings import Settings, count, require
from ane_train.model.hyperparameters import Hyperparameters
from ane_train.model.layers import LayerBuilder, Norm
from ane_train.model.network import LearnedPositions, Stem
from ane_train.model.quantized import from_stored_tensors
from ane_train.model.rope import not_implemented
from ane_train.support.errors import Error

ROOT = "transformer."
_OWN_KEYS = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
}
"""transformers reads either key of each pair."""


class GPT2(Architecture):
    model_type = "gpt2"
    title = "GPT-2"
    transformers_class = "GPT2LMHeadModel"
    embedding, layer_prefix, final_norm = f"{ROOT}wte", f"{ROOT}h", f"{ROOT}ln_f"
    projections = ("c_attn", "c_proj", "c_fc")
    spare_weights = re.compile(r"(transformer\.)?h\.\d+\.attn\.(masked_)?bias")  # They are causal masks.
    defaults: ClassVar[Settings] = {
        "vocab_size": 50257,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_positions": 1024,
        "layer_norm_epsilon": 1e-5,
        "activation_function": "gelu_new",
        "tie_word_embeddings": True,
    }
    example: ClassVar[Settings] = {"layer_norm_epsilon": 1e-4}

    def layer(self, b: LayerBuilder, c: Hyperparameters, index: int) -> None:
        linear = partial(b.linear, bias=True, transposed=True)
        output = partial(b.output, bias=True, transposed=True)
        width, size = c.hidden_size, c.head_dim
        with b.branch("attn", self.norm(c, "ln_1")) as x:
            q, k, v = b.split(linear("attn.c_attn", x, 3 * width, size), dict.fromkeys("qkv", width), size)
            output("attn.c_proj", b.attention(b.times(q, size**-0.5), k, v))
        with b.branch("ffn", self.norm(c, "ln_2")) as x:
            output("mlp.c_proj", b.activation(linear("mlp.c_fc", x, c.intermediate_size), "gelu_tanh"))

    def norm(self, c: Hyperparameters, module: str) -> Norm:
        return Norm(module, c.rms_norm_eps, kind="layer", has_bias=True)

    def stem(self, c: Hyperparameters) -> Stem:
        positions = LearnedPositions(f"{ROOT}wpe.weight", c.max_position_embeddings)
        return dataclasses.replace(super().stem(c), positions=positions)

    def read(self, settings: Settings) -> dict[str, Any]:
        self.refuse_unimplemented(settings)
        require(
            settings,
            scale_attn_weights=True,
            scale_attn_by_inverse_layer_idx=False,
            add_cross_attention=False,
        )
        if settings["activation_function"] not in ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"):
            raise not_implemented("activation_function", settings["activation_function"])
        sizes = {name: count(settings, name if name in settings else own) for name, own in _OWN_KEYS.items()}
        width, heads = sizes["hidden_size"], sizes["num_attention_heads"]
        if width % heads:
            raise Error(f"n_embd ({width}) must be a multiple of n_head ({heads})")
        return sizes | {
            "model_type": self.model_type,
            "intermediate_size": 4 * width if settings.get("n_inner") is None else count(settings, "n_inner"),
            "num_key_value_heads": heads,
            "head_dim": width // heads,
            "rms_norm_eps": settings["layer_norm_epsilon"],
            **{name: settings[name] for name in ("vocab_size", "tie_word_embeddings")},
        }

    def write(self, c: Hyperparameters) -> dict[str, Any]:
        return {
            "architectures": [self.transformers_class],
            "model_type": self.model_type,
            **{own: getattr(c, name) for name, own in _OWN_KEYS.items()},
            "n_ctx": c.max_position_embeddings,  # mlx-lm needs it
            "n_inner": c.intermediate_size,
            "vocab_size": c.vocab_size,
            "layer_norm_epsilon": float(c.rms_norm_eps),
            "activation_function": "gelu_new",
            "tie_word_embeddings": c.tie_word_embeddings,
        }

    def stored_name(self, name: str) -> str:
        """Leaves the root out, as OpenAI's files do. mlx-lm loads no others."""
        return name.removeprefix(ROOT)

    def name_in_mlx_lm(self, name: str) -> str:
        return f"model.{name.removeprefix(ROOT)}"

    def undo_conversion(self, c: Hyperparameters, tensors: dict[str, Any]) -> None:
        """Puts the root back, and turns mlx-lm's projections, which expands any that are quantised."""
        parameters = self.network(c).parameters()
        turned = {
            self.name_in_mlx_lm(name): each.shape[::-1]
            for name, each in parameters.items()
            if each.is_transposed
        }
        stored = from_stored_tensors(tensors, turned)
        tensors.clear()
        for name, tensor in stored.items():
            own = (
                name
                if name.startswith((ROOT, self.lm_head, "score."))
                else ROOT + name.removeprefix("model.")
            )
            if own in tensors:
                raise Error(f"tensor {own} is stored twice, once as {name}")
            tensors[own] = np.ascontiguousarray(np.asarray(tensor).T) if name in turned else tensor

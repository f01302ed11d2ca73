"""Everything that decides the text of a model's programs: padded sizes and the choices of plan."""

from __future__ import annotations

from dataclasses import dataclass

from ane_train.mil.ir import ALIGNMENT
from ane_train.model import PROJECTION_PATHS, ModelConfig


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Projection:
    """A linear layer, and the names of the values on each side of it."""

    name: str
    source: str
    result: str

    @property
    def path(self) -> str:
        """Its name in transformers, below the layer."""
        return PROJECTION_PATHS[self.name]


PROJECTIONS = {
    projection.name: projection
    for projection in (
        Projection("q_proj", "attn_in", "q_raw"),
        Projection("k_proj", "attn_in", "k_raw"),
        Projection("v_proj", "attn_in", "v"),
        Projection("o_proj", "context", "attn_out"),
        Projection("gate_proj", "ffn_in", "gate"),
        Projection("up_proj", "ffn_in", "up"),
        Projection("down_proj", "hidden", "ffn_out"),
    )
}


@dataclass(frozen=True)
class Block:
    """Half a layer: a norm, a branch that runs on the device, and a residual add."""

    name: str
    path: str
    norm: str

    @property
    def projections(self) -> list[Projection]:
        return [each for each in PROJECTIONS.values() if each.path.startswith(f"{self.path}.")]


ATTENTION = Block("attn", "self_attn", "input_layernorm.weight")
FFN = Block("ffn", "mlp", "post_attention_layernorm.weight")
BLOCKS = (ATTENTION, FFN)


@dataclass(frozen=True)
class Recipe:
    config: ModelConfig
    batch_size: int
    """The rows in one dispatch."""
    seq_len: int
    plan: str = "fused"
    weights: str = "separate"
    activation: str = "exp"
    quantize: str = "none"
    lora_rank: int = 0
    lora_scale: float = 1.0
    lora_targets: tuple[str, ...] = ()
    backward: bool = True
    norm_on_device: bool = False
    dw_share: float = 0.0
    classifier_share: float = 0.0
    lanes: int = 1
    """Parts of the batch that take turns on the device, so that the host works on one while another runs."""

    @property
    def rows(self) -> int:
        """Of a whole step."""
        return self.batch_size * self.lanes

    @property
    def row_length(self) -> int:
        return aligned(self.seq_len)

    @property
    def tokens(self) -> int:
        """The width of every activation: the padded rows of the batch, side by side."""
        return self.batch_size * self.row_length

    @property
    def trains_base(self) -> bool:
        return self.backward and not self.lora_rank

    @property
    def adapter_size(self) -> int:
        """The number of LoRA parameters in the whole model."""
        widths = sum(sum(self.config.projection_shape(name)) for name in self.lora_targets)
        return self.config.num_hidden_layers * self.lora_rank * widths

    @property
    def any_dw_on_device(self) -> bool:
        return any(map(self.dw_on_device, range(self.config.num_hidden_layers)))

    @property
    def queued_layers(self) -> int:
        """How many layers the sgemm queue may fall behind. With a share of dW gone, it can catch up later."""
        return 4 if self.dw_share else 2

    def size(self, value: str) -> int:
        """The channels of a value, or of its gradient, that hold numbers of the model."""
        config = self.config
        kind = value.removeprefix("d_")
        if kind.startswith(("attn_", "ffn_")):
            return config.hidden_size
        if kind in ("gate", "up", "hidden"):
            return config.intermediate_size
        if kind in ("q_norm", "k_norm"):
            return config.head_dim
        heads = (
            config.num_attention_heads if kind in ("q_raw", "q", "context") else config.num_key_value_heads
        )
        return heads * config.head_dim

    def channels(self, value: str) -> int:
        """Its channels on the device. Padding is zero; heads are never padded, or they would not line up."""
        padded = value.removeprefix("d_").startswith(("attn_", "ffn_", "gate", "up", "hidden"))
        return aligned(self.size(value)) if padded else self.size(value)

    def dw_on_device(self, layer: int) -> bool:
        """Spreads the device's share evenly over the layers, so that the CPU's queue never runs dry."""
        return round((layer + 1) * self.dw_share) > round(layer * self.dw_share)


def parameter_name(layer: int, path: str) -> str:
    return f"model.layers.{layer}.{path}"

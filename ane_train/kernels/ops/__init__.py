"""An op for each kind of node, with its forward, its backward and what it saves between them."""

from typing import Any

from ane_train.kernels.ops.activation import Activation
from ane_train.kernels.ops.attention import Attention
from ane_train.kernels.ops.base import Op, Wiring
from ane_train.kernels.ops.blocked_attention import BlockedAttention
from ane_train.kernels.ops.channel_slice import TakeChannels
from ane_train.kernels.ops.delta_rule import DeltaRule
from ane_train.kernels.ops.elementwise import Times
from ane_train.kernels.ops.experts import Experts
from ane_train.kernels.ops.glu import Glu
from ane_train.kernels.ops.linear import Linear
from ane_train.kernels.ops.norm import HeadNorm
from ane_train.kernels.ops.rope import Rope
from ane_train.kernels.ops.sharing import Receive, Send
from ane_train.kernels.ops.short_convolution import ShortConvolution
from ane_train.model import experts, layers

OPS: dict[type[layers.Node], type[Op[Any]]] = {
    experts.Experts: Experts,
    layers.Activation: Activation,
    layers.Attention: Attention,
    layers.DeltaRule: DeltaRule,
    layers.Glu: Glu,
    layers.HeadNorm: HeadNorm,
    layers.Linear: Linear,
    layers.ChannelSlice: TakeChannels,
    layers.Receive: Receive,
    layers.Rope: Rope,
    layers.Send: Send,
    layers.ShortConvolution: ShortConvolution,
    layers.Times: Times,
}


def make_op(node: layers.Node, wiring: Wiring) -> Op[Any]:
    if isinstance(node, layers.Attention) and wiring.spec.attends_in_blocks:
        return BlockedAttention(node, wiring)
    return OPS[type(node)](node, wiring)

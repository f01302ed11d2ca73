"""Each kind of node, alone between plain inputs and outputs, against torch's autograd."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ane_train import mil
from ane_train.device import Emulator
from ane_train.kernels import BranchPlan, HostFragment, Operand, Positions, Role, Spec
from ane_train.kernels.builder import make_kernels
from ane_train.kernels.forms import AVOIDABLE
from ane_train.kernels.operands import activation, normal
from ane_train.kernels.ops import OPS
from ane_train.kernels.ops.base import Wiring
from ane_train.model import PRESETS, layers
from ane_train.model.experts import Experts
from ane_train.model.layers import Norm, Value
from ane_train.model.rope import Rotation

ROWS, LENGTH, SIZE = 2, 32, 16
SPEC = Spec(PRESETS["tiny"], ROWS, LENGTH)
X, Y, Q, K, V = (
    Value("x", 64),
    Value("y", 96),
    Value("q", 96, SIZE),
    Value("k", 32, SIZE),
    Value("v", 32, SIZE),
)
OUT = Value("out", 96, SIZE)


def heads(x):
    """From [channels, tokens] to [rows, heads, length, size]."""
    return x.reshape(-1, SIZE, ROWS, LENGTH).permute(2, 0, 3, 1)


def channels(x):
    return x.permute(1, 3, 0, 2).flatten(0, 1).flatten(1)


def linear(t):
    y = t["m.q_proj.weight"] @ t["x"] + (t["m.q_proj.bias"][:, :1] if "m.q_proj.bias" in t else 0)
    if "m.q_proj.lora_A.weight" in t:
        y = y + 2 * t["m.q_proj.lora_B.weight"] @ t["m.q_proj.lora_A.weight"] @ t["x"]
    return y


def head_norm(offset):
    return lambda t: channels(F.rms_norm(heads(t["q"]), (SIZE,), t["n.weight"][:, 0] + offset, 1e-2))


def rope(t):
    angles = torch.outer(torch.arange(LENGTH), 50.0 ** -(torch.arange(0, SIZE, 2) / SIZE))
    turned = torch.complex(*heads(t["q"]).chunk(2, -1)) * torch.polar(torch.full_like(angles, 0.3), angles)
    return channels(torch.cat([turned.real, turned.imag], -1))


def partial_rope(t):
    angles = torch.outer(torch.arange(LENGTH), 50.0 ** -(torch.arange(6) / 6))
    first, second, rest = heads(t["q"]).split([6, 6, 4], -1)
    turned = torch.complex(first, second) * torch.polar(torch.ones_like(angles), angles)
    return channels(torch.cat([turned.real, turned.imag, rest], -1))


def attention(window):
    seen = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril().triu(1 - window)
    return lambda t: channels(
        F.scaled_dot_product_attention(*(heads(t[n]) for n in "qkv"), seen, scale=1.0, enable_gqa=True)
    )


def glu(function):
    return lambda t: function(t["y"]) * t["up"]


def gelu(x):
    return F.gelu(x, approximate="tanh")


def delta_rule(t):
    """Token by token, each row by itself."""
    x = F.pad(t["mixed"].reshape(160, ROWS, LENGTH).transpose(0, 1), (3, 0))
    q, k, v = F.silu(F.conv1d(x, t["m.conv1d.weight"][:, None], groups=160)).split([32, 32, 96], 1)
    q, k = (
        F.normalize(each.reshape(ROWS, 2, SIZE, LENGTH), dim=2).repeat_interleave(3, 1) for each in (q, k)
    )
    v, state, outputs = v.reshape(ROWS, 6, SIZE, LENGTH), torch.zeros(ROWS, 6, SIZE, SIZE), []
    log_decay = -t["m.A_log"].exp() * F.softplus(t["a"] + t["m.dt_bias"])
    decay, strength = (
        each.reshape(6, ROWS, 1, LENGTH).transpose(0, 1) for each in (log_decay.exp(), t["b"].sigmoid())
    )
    for i in range(LENGTH):
        state = state * decay[..., i, None]
        state = (
            state + strength[..., i, None] * (v[..., i, None] - state @ k[..., i, None]) @ k[..., i, None].mT
        )
        outputs.append((state @ q[..., i, None] / SIZE**0.5)[..., 0])
    return channels(F.rms_norm(torch.stack(outputs, 2), (SIZE,), t["n.weight"][:, 0], 1e-4))


def short_convolution(t):
    b, c, x = t["fused"].reshape(3, 96, ROWS, LENGTH).transpose(1, 2)
    bias = t["m.bias"][:, 0] if "m.bias" in t else None
    y = c * F.conv1d(F.pad(b * x, (2, 0)), t["m.weight"][:, None], bias, groups=96)
    return y.transpose(0, 1).flatten(1)


FUSED = (Value("fused", 288),)
DELTA_INPUTS = (Value("mixed", 160), Value("b", 6, 1), Value("a", 6, 1))
LORA = {"lora_rank": 32, "lora_scale": 2.0, "lora_targets": ("q_proj",)}
GLU_INPUTS = (Y, replace(Y, name="up"))
UNGROUPED = (Q, replace(Q, name="k"), replace(Q, name="v"))
CASES = {
    "linear": (layers.Linear((X,), OUT, "m.q_proj", bias=True), linear, {}),
    "linear with an adapter": (layers.Linear((X,), OUT, "m.q_proj"), linear, LORA),
    "head norm": (layers.HeadNorm((Q,), OUT, Norm("n", 1e-2)), head_norm(0), {}),
    "head norm with an offset": (layers.HeadNorm((Q,), OUT, Norm("n", 1e-2, 1.0)), head_norm(1), {}),
    "head norm with no weight": (
        layers.HeadNorm((Q,), OUT, Norm("n", 1e-2, has_weight=False)),
        lambda t: channels(F.rms_norm(heads(t["q"]), (SIZE,), eps=1e-2)),
        {},
    ),
    "norm over all heads": (
        layers.HeadNorm((Q,), OUT, Norm("n", 1e-2), is_whole=True),
        lambda t: F.rms_norm(t["q"].T, (96,), t["n.weight"][:, 0], 1e-2).T,
        {},
    ),
    "exact gelu": (layers.Activation((Y,), OUT, "gelu"), lambda t: torch.nn.functional.gelu(t["y"]), {}),
    "gelu": (layers.Activation((Y,), OUT, "gelu_tanh"), lambda t: gelu(t["y"]), {}),
    "send": (layers.Send((Q,), OUT), lambda t: t["q"], {}),
    "receive": (layers.Receive((), OUT), lambda t: t["shared"], {}),
    "delta rule": (layers.DeltaRule(DELTA_INPUTS, OUT, "m", 2, SIZE, 4, Norm("n", 1e-4)), delta_rule, {}),
    "short convolution": (layers.ShortConvolution(FUSED, OUT, "m", 3), short_convolution, {}),
    "short convolution, biased": (layers.ShortConvolution(FUSED, OUT, "m", 3, True), short_convolution, {}),
    "sigmoid gate": (layers.Glu(GLU_INPUTS, OUT, "sigmoid"), glu(torch.sigmoid), {"plan": "classic"}),
    "rope": (layers.Rope((Q,), OUT, Rotation(SIZE, 50.0), 0.3), rope, {}),
    "rope on part of a head": (layers.Rope((Q,), OUT, Rotation(SIZE, 50.0, passed=4)), partial_rope, {}),
    "times": (layers.Times((Q,), OUT, 0.3), lambda t: 0.3 * t["q"], {}),
    "part": (layers.ChannelSlice((Q,), OUT, (48, 0)), lambda t: t["q"].roll(48, 0), {}),
    "attention": (layers.Attention((Q, K, V), OUT), attention(LENGTH), {}),
    "attention with no groups": (layers.Attention(UNGROUPED, OUT), attention(LENGTH), {}),
    "attention that keeps no probabilities": (layers.Attention((Q, K, V), OUT), attention(LENGTH), LORA),
    "attention with neither": (layers.Attention(UNGROUPED, OUT), attention(LENGTH), LORA),
    "classic attention": (layers.Attention(UNGROUPED, OUT), attention(LENGTH), {"plan": "classic"}),
    "sliding attention": (layers.Attention((Q, K, V), OUT, 5), attention(5), {}),
    "swiglu": (layers.Glu(GLU_INPUTS, OUT, "silu"), glu(F.silu), {}),
    "swiglu on the host": (layers.Glu(GLU_INPUTS, OUT, "silu"), glu(F.silu), {"plan": "classic"}),
    "geglu": (layers.Glu(GLU_INPUTS, OUT, "gelu_tanh"), glu(gelu), {}),
    "geglu on the host": (layers.Glu(GLU_INPUTS, OUT, "gelu_tanh"), glu(gelu), {"plan": "classic"}),
}


def wired(node, spec):
    last = layers.Linear((node.result,), Value("b_out", 32), "m.last")
    wiring = Wiring(spec, layers.Branch("b", Norm("b", 1e-5), Value("b_in", 32), (node, last)))
    wiring.operands |= {value: activation(spec, value, 1e4) for value in node.inputs}
    op = OPS[type(node)](node, wiring)
    wiring.operands[node.result] = op.result()
    return op


class Host:
    """Its parameters and its shared value are made up, and kept among the arrays."""

    def __init__(self, op, arrays):
        self._arrays, self._shapes = arrays, {each.path: each.shape for each in op.node.parameters()}

    def parameter(self, path):
        rows, *others = self._shapes[path]
        return self._made_up(path, (rows, int(np.prod(others))))

    def add_gradient(self, path, scaled):
        self._arrays[f"gradient of {path}"] = scaled.reshape(self.parameter(path).shape)

    def loss_scale(self):
        return 1.0

    def shared(self, name):
        return self._made_up("shared", (OUT.width, SPEC.tokens))

    def shared_gradient(self, name):
        return self._arrays.setdefault("gradient of shared", np.zeros_like(self.shared(name)))

    def states(self):
        return None

    def _made_up(self, name, shape):
        values = np.random.default_rng(len(name)).normal(-2 * ("A_log" in name), 1, shape)
        return self._arrays.setdefault(name, values.astype("f4"))


def run(op, steps, wanted, arrays):
    """Each fragment is a kernel of its own. An input that `arrays` lacks is made up, and added to it."""
    groups = {str(index): [step] for index, step in enumerate(steps) if callable(step)}
    wanted = [*wanted, *(each for step in steps if isinstance(step, HostFragment) for each in step.reads)]
    kernels, random = (
        make_kernels(op.spec, groups, {each.name for each in wanted}, [0]),
        np.random.default_rng([1, len(arrays)]),
    )

    def given(operand):
        if operand.name not in arrays:
            noise = random.standard_normal((operand.rows, operand.columns))
            arrays[operand.name] = (
                noise**0 if operand.role is Role.SCALE else operand.typical(noise)
            ).astype("f2")
        return arrays[operand.name]

    for index, step in enumerate(steps):
        if isinstance(step, HostFragment):
            arrays |= {each.name: np.zeros((each.rows, each.columns), "f2") for each in step.writes}
            positions = Positions(np.arange(SPEC.tokens) % LENGTH, SPEC.tokens)
            step.run(positions, [given(each) for each in (*step.reads, *step.writes)], Host(op, arrays))
        elif kernel := kernels.get(str(index)):
            ports = {port: np.zeros(kind.shape, "f2") for port, kind in kernel.inputs.types.items()}
            for slot in kernel.inputs.slots.values():
                ports[slot.port].reshape(slot.rows, -1)[:, : slot.columns] = given(slot.operand)
            results = Emulator(mil.chip("m4")).compile(kernel.source()).evaluate(ports)
            arrays |= {name: results[s.port].reshape(s.rows, -1) for name, s in kernel.outputs.slots.items()}


def distance(ours, theirs):
    return np.linalg.norm(ours - theirs.detach().numpy()) / float(theirs.detach().norm())


@pytest.mark.parametrize("avoid", [(), AVOIDABLE], ids=["default forms", "second forms"])
@pytest.mark.parametrize("case", CASES)
def test_forward_and_backward_match_autograd(case, avoid):
    node, reference, changes = CASES[case]
    op, arrays = wired(node, replace(SPEC, avoid=avoid, **changes)), {}
    if isinstance(node, layers.Glu | layers.Activation):  # far out on both sides, where a cube would overflow
        arrays["y"] = np.geomspace(1, 60, 96)[:, None] * np.random.default_rng(0).normal(size=(96, 64))
        arrays["y"] = np.where(np.abs(arrays["y"]) > 50, arrays["y"], arrays["y"] / 8).astype("f2")
    run(op, op.forward(), [op.output, *op.saves()], arrays)
    tensors = {
        name: torch.tensor(array, dtype=torch.float32, requires_grad=True) for name, array in arrays.items()
    }
    expected = reference(tensors)
    assert distance(arrays["out"], expected) < 3e-3

    # Backward gets only what the op says that it saves.
    kept = {each.name for each in op.saves()} | {
        name for name in arrays if name.endswith(("weight", "bias", "A_log"))
    }
    later, terms = {name: arrays[name] for name in kept}, op.gradient_terms()
    gathering = [step for value in node.inputs for step in op.gather_gradient(value)]
    run(op, op.backward() + gathering, [*op.d_inputs, *(term.left for term in terms)], later)
    expected.backward(torch.tensor(later["d_out"], dtype=torch.float32))
    for operand, gradient in zip(op.inputs, op.d_inputs, strict=True):
        assert distance(later[gradient.name], tensors[operand.name].grad) < 5e-3, operand.name
    on_host = {
        name.removeprefix("gradient of "): each for name, each in later.items() if "gradient of" in name
    }
    is_shared = isinstance(node, layers.Send | layers.Receive)
    assert len(on_host) == (len(node.parameters()) if node.is_recurrent else is_shared)
    for name, gradient in on_host.items() if not isinstance(node, layers.Send) else ():
        assert distance(gradient, tensors[name].grad) < 5e-3, name
    for term in terms:
        right = later[term.right.name].T if term.right else np.ones((SPEC.tokens, 1))
        gradient = term.factor * later[term.left.name].astype(float) @ right
        assert distance(gradient, tensors[term.parameter].grad[:, : right.shape[1]]) < 5e-3, term.parameter


@pytest.mark.parametrize("avoid", [(), ("norm-by-maximum",)], ids=str)
def test_a_head_norm_is_right_from_its_epsilon_to_its_limit(avoid):
    op = wired(layers.HeadNorm((Q,), OUT, Norm("n", 1e-6)), replace(SPEC, avoid=avoid))
    sizes = np.geomspace(1e-4, 0.99 * op.largest_input(Q), SPEC.tokens)
    arrays = {"q": (sizes * np.random.default_rng(0).uniform(-1, 1, (96, SPEC.tokens))).astype("f2")}
    run(op, op.forward(), [op.output], arrays)
    split = arrays["q"].astype(float).reshape(-1, SIZE, SPEC.tokens)
    expected = split / np.sqrt((split**2).mean(1, keepdims=True) + 1e-6) * arrays["n.weight"][:, :1]
    errors = np.linalg.norm(arrays["out"] - expected.reshape(96, -1), axis=0)
    assert (errors < 5e-3 * np.linalg.norm(expected, axis=(0, 1))).all()


def test_every_kind_of_node_has_an_op_and_a_case():
    """Experts need the host's routing, so tests/runtime has their cases."""
    kinds = {each for each in layers.Node.__subclasses__() if each.__module__ == layers.__name__}
    assert kinds == set(OPS) - {Experts} == {type(node) for node, _, _ in CASES.values()}


@pytest.mark.parametrize("limit", [0, np.inf, np.nan])
def test_an_operand_must_state_its_limit(limit):
    with pytest.raises(ValueError, match="states no limit"):
        Operand(name="x", role=Role.ACTIVATION, shape=(1, 32, 1, 32), limit=limit, typical=normal())


def test_an_op_that_forgets_to_save_what_it_reads_is_refused(monkeypatch):
    monkeypatch.setattr(OPS[layers.Glu], "saves", lambda _: [])
    with pytest.raises(ValueError, match=r"by_gate.*which no op saves"):
        BranchPlan(SPEC, SPEC.config.network.layers[0][1], [0])

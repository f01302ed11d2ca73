"""Model files of https://github.com/karpathy/llama2.c: version 0 (run.c), 1, and 2 (int8, runq.c)."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ane_train.formats.io.files import check_finite
from ane_train.formats.io.raw_tensors import (
    check_size,
    halves_to_pairs,
    is_rotated,
    pairs_to_halves,
    read_array,
)
from ane_train.formats.rounding import row_blocks
from ane_train.model import Model, ModelConfig
from ane_train.model.config import EMBEDDING, FINAL_NORM, LM_HEAD
from ane_train.model.quantized import release
from ane_train.support.errors import Error
from ane_train.support.long_phases import Phase

MAGIC = b"24ka"
FILE_NAME = "model.bin"

_BARE_HEADER = struct.Struct("<7i")
_HEADER = struct.Struct("<4si7iBi215x")
_FIXED_SETTINGS = {
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "rope_scaling": None,
    "qkv_bias": False,
    "qk_norm": False,
}
_ROPE_TABLES = "cosines and sines"


@dataclass(frozen=True)
class _Layout:
    config: ModelConfig
    version: int
    group_size: int = 0  # how many values share a scale, in version 2

    @property
    def header_size(self) -> int:
        return (_HEADER if self.version else _BARE_HEADER).size

    def sections(self) -> dict[str, tuple[int, ...]]:
        """Gives the shape of each tensor that follows the header, in order."""

        def of_each_layer(*paths: str) -> list[str]:
            layers = range(self.config.num_hidden_layers)
            return [f"model.layers.{layer}.{path}.weight" for path in paths for layer in layers]

        attention_norm, ffn_norm = of_each_layer("input_layernorm"), of_each_layer("post_attention_layernorm")
        attention = of_each_layer(*(f"self_attn.{name}_proj" for name in "qkvo"))
        ffn = of_each_layer("mlp.gate_proj", "mlp.down_proj", "mlp.up_proj")
        if self.version == 0:
            order = [EMBEDDING, *attention_norm, *attention, *ffn_norm, *ffn, FINAL_NORM, _ROPE_TABLES]
        else:
            order = [*attention_norm, *ffn_norm, FINAL_NORM, EMBEDDING, *attention, *ffn]
        shapes = self.config.parameter_shapes()
        shapes[_ROPE_TABLES] = (2, self.config.max_position_embeddings, self.config.head_dim // 2)
        return {name: shapes[name] for name in [*order, LM_HEAD] if name in shapes}

    def is_quantised(self, shape: tuple[int, ...]) -> bool:
        return self.version == 2 and len(shape) == 2

    def stored_size(self, shape: tuple[int, ...]) -> int:
        count = math.prod(shape)
        return count + 4 * (count // self.group_size) if self.is_quantised(shape) else 4 * count


def looks_like_version_0(head: bytes) -> bool:
    """Whether seven sizes make sense together, which is all that marks a file of version 0."""
    try:
        _bare_layout(head)
    except Error:
        return False
    return True


def _config(sizes: list[int], tied: bool) -> ModelConfig:
    width, inner, layers, heads, kv_heads, vocabulary, positions = sizes
    if heads <= 0 or width % heads:
        raise Error(f"the header is damaged: a width of {width} cannot have {heads} heads")
    return ModelConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=width // heads,
        vocab_size=vocabulary,
        max_position_embeddings=positions,
        tie_word_embeddings=tied,
        **_FIXED_SETTINGS,  # type: ignore[arg-type]
    )


def _bare_layout(head: bytes) -> _Layout:
    *sizes, vocabulary, positions = _BARE_HEADER.unpack_from(head.ljust(_BARE_HEADER.size, b"\0"))
    return _Layout(_config([*sizes, abs(vocabulary), positions], tied=vocabulary > 0), version=0)


def _marked_layout(head: bytes) -> _Layout:
    if len(head) < _HEADER.size:
        raise Error("is cut short inside its llama2.c header")
    _, version, *sizes, tied, group_size = _HEADER.unpack_from(head)
    if version not in (1, 2):
        raise Error(f"llama2.c version {version} is unknown; versions 0, 1 and 2 are read")
    layout = _Layout(_config(sizes, bool(tied)), version, group_size)
    if version == 2 and (group_size <= 0 or layout.config.hidden_size % group_size):
        raise Error(f"the header is damaged: group size {group_size} does not divide the width")
    return layout


def _read_layout(path: Path) -> _Layout:
    with path.open("rb") as file:
        head = file.read(_HEADER.size)
    layout = _marked_layout(head) if head.startswith(MAGIC) else _bare_layout(head)
    size = layout.header_size + sum(map(layout.stored_size, layout.sections().values()))
    check_size(path.stat().st_size, size, f"a llama2.c version {layout.version} model")
    return layout


def read_config(path: Path) -> ModelConfig:
    return _read_layout(path).config


def read_parameters(path: Path) -> dict[str, np.ndarray]:
    layout = _read_layout(path)
    parameters = {}
    with path.open("rb") as file:
        file.seek(layout.header_size)
        for name, shape in layout.sections().items():
            if name == _ROPE_TABLES:
                file.seek(layout.stored_size(shape), 1)
                continue
            if layout.is_quantised(shape):
                weight = _read_quantised(file, shape, layout.group_size)
            else:
                weight = read_array(file, shape)
            check_finite(name, weight)
            parameters[name] = pairs_to_halves(weight, layout.config.head_dim) if is_rotated(name) else weight
    return {name: parameters[name] for name in layout.config.parameter_shapes()}


def _read_quantised(file: BinaryIO, shape: tuple[int, ...], group_size: int) -> np.ndarray:
    groups = read_array(file, shape, "i1").reshape(-1, group_size)
    with np.errstate(over="ignore", invalid="ignore"):  # the caller names a tensor that is not finite
        return (groups * read_array(file, (len(groups), 1))).reshape(shape)


def check_writable(config: ModelConfig) -> None:
    fixed = _FIXED_SETTINGS | {"head_dim": config.hidden_size / config.num_attention_heads}
    faults = [
        f"{name} = {getattr(config, name)} (it assumes {f'{value:g}' if isinstance(value, float) else value})"
        for name, value in fixed.items()
        if getattr(config, name) != value
    ]
    if not faults and (architecture := config.architecture).model_type != "llama":
        faults = [f"the layers of {architecture.title}"]
    if faults:
        raise Error(
            f"llama2.c's format cannot express {', '.join(faults)}; export with the format hf instead"
        )


def group_size_for(config: ModelConfig) -> int:
    """Gives a size that divides both widths, as runq.c quantises every matrix's inputs in the same groups."""
    return math.gcd(64, config.hidden_size, config.intermediate_size)


def write_model(model: Model, path: Path, quantised: bool) -> None:
    config = model.config
    width, inner, positions = config.hidden_size, config.intermediate_size, config.max_position_embeddings
    sizes = [width, inner, config.num_hidden_layers, config.num_attention_heads, config.num_key_value_heads]
    tied, vocabulary = config.tie_word_embeddings, config.vocab_size
    if quantised:
        layout = _Layout(config, 2, group_size_for(config))
        header = _HEADER.pack(MAGIC, 2, *sizes, vocabulary, positions, tied, layout.group_size)
    else:
        layout = _Layout(config, 0)
        header = _BARE_HEADER.pack(*sizes, vocabulary if tied else -vocabulary, positions)
    with path.open("wb") as file:
        file.write(header)
        sections = layout.sections()
        for name, shape in Phase(f"Writing {path.name}", len(sections)).over(sections.items()):
            if name == _ROPE_TABLES:
                file.write(_rope_tables(config).data)
                continue
            weight = check_finite(name, model.plain_weight(name))
            paired = halves_to_pairs(weight, config.head_dim) if is_rotated(name) else weight
            _write_weight(file, paired, layout.group_size if layout.is_quantised(shape) else 0)
            release(model.parameters[name])


def _write_weight(file: BinaryIO, weight: np.ndarray, group_size: int) -> None:
    if not group_size:
        file.write(np.ascontiguousarray(weight).data)
        return
    blocks = [_quantise(block, group_size) for block in row_blocks(weight)]
    file.writelines(steps.data for steps, _ in blocks)
    file.writelines(scales.data for _, scales in blocks)


def _rope_tables(config: ModelConfig) -> np.ndarray:
    angles = np.outer(np.arange(config.max_position_embeddings), config.rope_frequencies())
    return np.array([np.cos(angles), np.sin(angles)], np.float32)


def _quantise(weight: np.ndarray, group_size: int) -> list[np.ndarray]:
    groups = weight.reshape(-1, group_size)
    scales = np.abs(groups).max(axis=1, keepdims=True) / np.float32(127)
    steps = groups / np.where(scales > 0, scales, 1)
    return [np.rint(steps, out=steps).clip(-127, 127, out=steps).astype(np.int8), scales]

"""Names a quantised export's tensors and describes their bits as mlx-lm does when it converts a model."""

from collections.abc import Sequence
from typing import Any

from ane_train.formats.codes import Codes
from ane_train.formats.hf import towers
from ane_train.formats.hf.quantized_config import QUANTIZATION_KEYS
from ane_train.formats.rounded_model import Piece, RoundedModel

METADATA = {"format": "mlx"}


def pieces_of(rounded: RoundedModel) -> list[Piece]:
    """Gives the file's tensors. There the experts' gates and up projections are two stacks."""
    architecture, network = rounded.model.config.architecture, rounded.model.config.network
    prefix = towers.IN_MLX_LM if architecture.is_always_wrapped else towers.PLAIN
    layers = {
        network.parameter_name(layer, stack): layer
        for layer, node in network.experts.items()
        for stack in node.stacks
    }
    pieces = []
    for name, shape in rounded.shapes.items():
        if name not in layers:
            pieces.append(Piece(name, {towers.stored_name(prefix, architecture.name_in_mlx_lm(name)): shape}))
            continue
        kinds, (experts, rows, columns) = name.rpartition(".")[2].split("_")[:-1], shape
        for band, kind in enumerate(kinds):
            own = network.parameter_name(layers[name], f"{architecture.experts_in_mlx_lm}.{kind}_proj.weight")
            stored = {towers.stored_name(prefix, own): (experts, rows // len(kinds), columns)}
            pieces.append(Piece(name, stored, band, len(kinds)))
    return pieces


def quantization_settings(rounded: RoundedModel, pieces: Sequence[Piece]) -> dict[str, Any]:
    """Gives the entries of config.json, which list each module that has other bits than the usual."""
    usual = rounded.rounding.codes
    assert usual
    settings = _entry(usual)
    for piece in pieces:
        if rounded.is_matrix(piece.name) and (own := rounded.codes_of(piece.name)) != usual:
            modules = (stored.removesuffix(".weight") for stored in piece.stored)
            settings |= dict.fromkeys(modules, _entry(own) if own else False)
    return dict.fromkeys(QUANTIZATION_KEYS, settings)


def _entry(codes: Codes) -> dict[str, Any]:
    return {"group_size": codes.group_size, "bits": codes.bits, "mode": "affine"}

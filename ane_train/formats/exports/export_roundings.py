"""The roundings that each format offers for a `--dtype` and a `--quantize`, the smallest first."""

from dataclasses import replace

from ane_train.formats.codes import Codes
from ane_train.formats.gguf import blocks
from ane_train.formats.gguf.families import family_of
from ane_train.formats.hf.quantized_config import Storage
from ane_train.formats.llama2c import checkpoint as llama2c
from ane_train.formats.rounded_model import Rounding
from ane_train.formats.rounding import Q8_0
from ane_train.model import Model
from ane_train.model.quantized import BITS_OF, GROUP_SIZE


def roundings(model: Model, format: str, dtype: str | None, quantize: str | None) -> list[Rounding]:
    """Gives those that count as what was asked for. For int4 none takes over 0.42 of the size of 16 bits."""
    if format == "gguf":
        return _for_gguf(model, dtype, "int8" if dtype == Q8_0 else quantize)
    if format == "llama2c-q8" and (size := llama2c.group_size_for(model.config)) % 8 == 0:
        return [Rounding("fp32", Codes(8, size, is_symmetric=True), matrices_only=True)]
    if not quantize:
        return [Rounding(dtype or "fp32")]
    storage = Storage.of(model.parameters)
    size = min(GROUP_SIZE, storage.quantization.group_size) if storage.quantization else GROUP_SIZE
    first = Rounding(dtype or _half_type(model, storage), Codes(BITS_OF[quantize], size))
    return [first, *(replace(first, changed_bits=bits) for bits in (5, 6) if quantize == "int4")]


def finer_roundings(
    model: Model, format: str, dtype: str | None, quantize: str | None
) -> dict[str, Rounding]:
    """Gives the larger ones that are still not exact, by the flags that ask for them."""
    finer = {}
    if quantize == "int4":
        finer["--quantize int8"] = roundings(model, format, dtype, "int8")[0]
    if format in ("hf", "gguf") and (quantize or dtype in ("bf16", Q8_0)):
        finer["--dtype fp16" + (" with no --quantize" if quantize else "")] = roundings(
            model, format, "fp16", None
        )[0]
    return finer


def _for_gguf(model: Model, dtype: str | None, quantize: str | None) -> list[Rounding]:
    if not quantize:
        dtypes = [dtype] if dtype else ["fp16", "fp32"]
        return [Rounding(each, matrices_only=True) for each in dtypes]
    uncoded = frozenset(family_of(model.config).split_in_blocks(model.config))
    codes = Codes(BITS_OF[quantize], blocks.GROUP_SIZE, is_symmetric=quantize == "int8")
    first = Rounding("fp16", codes, matrices_only=True, uncoded=uncoded)
    return [first, replace(first, changed_bits=5)] if quantize == "int4" else [first]


def _half_type(model: Model, storage: Storage) -> str:
    """Picks the type that mlx-lm will compute in. Some models overflow fp16, and some need its bits."""
    return "fp16" if storage.dtype == "float16" or model.config.network.never_quantized else "bf16"

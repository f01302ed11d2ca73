"""Writes model.gguf, the one file that llama.cpp, Ollama and LM Studio load, one tensor at a time."""

import importlib.util
import logging
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ane_train.formats.codes import Codes
from ane_train.formats.gguf import blocks, modelfile
from ane_train.formats.gguf.blocks import GROUP_SIZE
from ane_train.formats.gguf.embedding import embedding_vocabulary
from ane_train.formats.gguf.families import Family, family_of
from ane_train.formats.gguf.served_chat import ServedChat
from ane_train.formats.gguf.vocabulary import cut_words_alike, strips_as_phi3, vocabulary_settings
from ane_train.formats.hf import tokenizer as huggingface_tokenizer
from ane_train.formats.io.tensor_file import bytes_of
from ane_train.formats.rounded_model import RoundedModel
from ane_train.formats.rounding import FLOAT_TYPES
from ane_train.model import Model
from ane_train.model.quantized import QuantizedWeight
from ane_train.support.allowances import stop_unless_allowed
from ane_train.support.errors import Error
from ane_train.support.long_phases import Phase
from ane_train.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from gguf import GGUFWriter

FILE_NAME = "model.gguf"

_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def require_package() -> None:
    if importlib.util.find_spec("gguf") is None:
        raise Error("the format gguf needs the package gguf: pip install gguf")


@dataclass(frozen=True)
class Header:
    """All of a GGUF export but its weights."""

    family: Family
    name: str
    licence: Mapping[str, str]
    vocabulary: dict[str, Any]
    sampling: dict[str, float]
    templates: Mapping[str, str]
    modelfile: str

    @classmethod
    def of(cls, model: Model, title: str, system_prompt: str | None, card: Mapping[str, str]) -> "Header":
        """Raises an Error if llama.cpp or Ollama would feed the model anything else than training did."""
        if not model.tokenizer_files:
            raise Error(
                f"a GGUF file holds its tokenizer, and {model.name} has none; "
                "train on text or with --tokenizer, or export with the format hf"
            )
        files = huggingface_tokenizer.completed(model.tokenizer_files)
        tokenizer, sampling = Tokenizer(files), huggingface_tokenizer.sampling_settings(files)
        family, chat = family_of(model.config), ServedChat(tokenizer, system_prompt)
        if model.config.pooling:
            vocabulary = embedding_vocabulary(tokenizer, model.config)
        else:
            vocabulary = vocabulary_settings(chat, model.config.vocab_size)
        if family.rules_in_ollama and not cut_words_alike(family.rules_in_ollama, vocabulary["pre"]):
            stop_unless_allowed(
                "other-tokens",
                f"Ollama applies the rules of {family.architecture}'s usual tokenizer to any such model, so "
                "it will tokenise some text differently from this one. llama.cpp follows the file.",
            )
        family.warn_if_window_is_ignored(model.config)
        # In a model that is called so, llama.cpp drops the spaces after every special token.
        name = re.sub(r"(?i)(phi)-?3", r"\1 3", title.encode(errors="replace").decode())
        name += " (phi-3)" if strips_as_phi3(tokenizer) else ""
        licence = {key.replace("_", "."): value for key, value in card.items() if key.startswith("license")}
        if model.config.pooling:
            return cls(family, name, licence, vocabulary, {}, {}, f"FROM ./{FILE_NAME}\n")
        text = modelfile.text(FILE_NAME, family.architecture, chat, sampling)
        return cls(family, name, licence, vocabulary, sampling, chat.templates(), text)


def write_model(rounded: RoundedModel, header: Header, folder: Path) -> None:
    """Writes the model's file and, for Ollama, a Modelfile beside it."""
    import gguf

    family, rounding = header.family, rounded.rounding
    (folder / modelfile.FILE_NAME).write_bytes(header.modelfile.encode())
    with closing(gguf.GGUFWriter(folder / FILE_NAME, family.architecture)) as writer:
        writer.add_name(header.name)
        _add_settings(writer, "general", header.licence)
        usual = rounding.codes and replace(rounding.codes, bits=rounding.changed_bits or rounding.codes.bits)
        file_type = "ALL_F32" if rounding.is_exact else f"MOSTLY_{_type_name(usual, rounding.dtype)}"
        writer.add_file_type(gguf.LlamaFileType[file_type])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in header.sampling.items():
            add = writer.add_int32 if key == "top_k" else writer.add_float32
            add(f"general.sampling.{_SAMPLING_KEYS[key]}", value)  # type: ignore[arg-type]
        _add_settings(writer, family.architecture, family.settings(rounded.model.config))
        _add_settings(writer, "tokenizer.ggml", header.vocabulary)
        writer.add_chat_template(
            [{"name": name, "template": text} for name, text in header.templates.items()]
        )
        _write_tensors(writer, rounded, family)


def _add_settings(writer: "GGUFWriter", prefix: str, settings: Mapping[str, Any]) -> None:
    from gguf import GGUFValueType

    for key, value in settings.items():
        kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        kind = GGUFValueType.ARRAY if isinstance(value, bytes) else kind
        writer.add_key_value(f"{prefix}.{key}", value, kind)


def _write_tensors(writer: "GGUFWriter", rounded: RoundedModel, family: Family) -> None:
    import gguf

    config = rounded.model.config
    names, tables = family.tensor_names(config), family.tables(config)
    matrices = [name for name in rounded.shapes if rounded.is_matrix(name)]
    if rounded.rounding.codes and (
        count := sum(rounded.shapes[name][-1] % GROUP_SIZE > 0 for name in matrices)
    ):
        logging.getLogger("ane_train").warning(
            f"GGUF's codes need rows of a multiple of {GROUP_SIZE} values, so {count} matrices stay in fp16"
        )
    for name, table in tables.items():
        writer.add_tensor_info(name, table.shape, table.dtype, table.nbytes)
    shapes = {name: shape for name, shape in rounded.shapes.items() if name in names}
    if positions := config.network.stem.positions:
        shapes[positions.table] = positions.count, config.hidden_size
    for name, shape in shapes.items():
        kind = gguf.GGMLQuantizationType[_type_name(rounded.codes_of(name), rounded.dtype_of(name))]
        if (bands := len(names[name])) > 1:
            shape = shape[0], shape[1] // bands, shape[2]
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        if len(shape) == 3 and not rounded.is_matrix(name):
            shape = shape[0], shape[2]
        for stored in names[name]:
            writer.add_tensor_info(stored, shape, np.dtype(np.float32), size, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()

    # The package's own call takes a tensor whole, which would double the largest one.
    assert writer.fout
    file = writer.fout[0]
    tensors = [
        _stored_blocks(rounded, family, name, band, len(names[name]))
        for name in shapes
        for band in range(len(names[name]))
    ]
    everything = [*(iter([table]) for table in tables.values()), *tensors]
    for parts in Phase("Writing", len(everything), "tensors").over(everything):
        writer.write_padding(file, file.tell())
        file.writelines(map(bytes_of, parts))
    writer.write_padding(file, file.tell())


def _type_name(codes: Codes | None, dtype: str) -> str:
    return blocks.TYPES[codes] if codes else FLOAT_TYPES[dtype]


def _stored_blocks(
    rounded: RoundedModel, family: Family, name: str, band: int, bands: int
) -> Iterator[np.ndarray]:
    """Yields a weight as the file has it. The largest, tables and stacks, need no converting as a whole."""
    config = rounded.model.config
    parts = (
        blocks.encoded(each) if isinstance(each, QuantizedWeight) else each
        for each in rounded.blocks(name, band, bands)
    )
    convert = partial(family.convert, config, name)
    if name in config.network.token_tables or (len(rounded.shapes[name]) == 3 and rounded.is_matrix(name)):
        yield from parts
    elif (positions := config.network.stem.positions) and name == positions.table:
        yield np.concatenate(list(parts))[positions.first_row :]
    elif rounded.codes_of(name):
        yield blocks.reordered(np.concatenate(list(parts)), convert)
    else:
        whole = np.concatenate(list(parts))
        yield convert(whole).astype(whole.dtype, copy=False)

"""Writes a model in the format that another program reads."""

import functools
import itertools
import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ane_train.formats import fingerprints, rounding
from ane_train.formats.exports import export_roundings, model_card
from ane_train.formats.exports.destination import Destination, OccupiedError
from ane_train.formats.exports.fine_tune import FineTune
from ane_train.formats.exports.kept_gain import GainCheck, Kept
from ane_train.formats.gguf import modelfile
from ane_train.formats.gguf import writer as gguf_model
from ane_train.formats.gguf.families import family_of
from ane_train.formats.gguf.vocabulary import has_qwen2s_rules
from ane_train.formats.hf import checkpoint as huggingface
from ane_train.formats.hf import tokenizer as huggingface_tokenizer
from ane_train.formats.hf import towers
from ane_train.formats.hf.config import model_type_of
from ane_train.formats.llama2c import checkpoint as llama2c
from ane_train.formats.llama2c import tokenizer as llama2c_tokenizer
from ane_train.formats.lora import adapters, bases, mlx, peft
from ane_train.formats.manifest import Manifest
from ane_train.formats.rounded_model import RoundedModel
from ane_train.formats.rounding import FLOAT_TYPES, Q8_0
from ane_train.formats.run import folder as run_folder
from ane_train.model import Model, ModelConfig, mapped
from ane_train.model.quantized import BITS_OF, is_quantized
from ane_train.support.allowances import allowing, stop_unless_allowed
from ane_train.support.errors import Error


class _Format(NamedTuple):
    entry: str  # the file by which a reader recognises it
    dtypes: tuple[str, ...]  # the default first


class _Request(NamedTuple):
    format: str
    dtype: str | None
    quantize: str | None

    @property
    def rounds(self) -> bool:
        dtypes = _FORMATS[self.format].dtypes
        return bool(self.quantize) or not dtypes or (self.dtype or dtypes[0]) != "fp32"


_FORMATS = {
    "hf": _Format(huggingface.CONFIG, tuple(FLOAT_TYPES)),
    "gguf": _Format(gguf_model.FILE_NAME, ("fp16", "bf16", Q8_0, "fp32")),
    "peft": _Format(adapters.CONFIG, tuple(FLOAT_TYPES)),
    "mlx": _Format(adapters.CONFIG, tuple(FLOAT_TYPES)),
    "llama2c": _Format(llama2c.FILE_NAME, ("fp32",)),
    "llama2c-q8": _Format(llama2c.FILE_NAME, ()),
}
EXPORT_FORMATS = tuple(_FORMATS)
ENTRY_FILES = sorted({format.entry for format in _FORMATS.values()})
EXPORT_DTYPES = (*FLOAT_TYPES, Q8_0)

_ADAPTER_WRITERS = {"peft": peft.write_adapter, "mlx": mlx.write_adapter}
_MODEL_FILES = {
    *(huggingface.CONFIG, huggingface.WEIGHTS, huggingface.INDEX),
    *(adapters.CONFIG, peft.WEIGHTS, mlx.WEIGHTS, llama2c.FILE_NAME),
}


def check_format(format: str, dtype: str | None = None, quantize: str | None = None) -> None:
    """Raise the Error that `export` would for any model."""
    if format not in EXPORT_FORMATS:
        raise Error(f"there is no export format {format!r}; the formats are {', '.join(EXPORT_FORMATS)}")
    if dtype is not None and dtype not in (dtypes := _FORMATS[format].dtypes):
        offered = f"it offers {', '.join(dtypes)}" if dtypes else "leave the dtype out"
        raise Error(f"the format {format} has no dtype {dtype!r:.40}; {offered}")
    if quantize not in (None, *BITS_OF):
        raise Error(f"--quantize is {' or '.join(BITS_OF)}, not {quantize!r:.40}")
    if quantize and format not in ("hf", "gguf"):
        raise Error(f"--quantize writes a whole model in the format hf or gguf, and not {format}")
    if quantize and dtype and format == "gguf":
        raise Error("in the format gguf, --quantize sets the weights' type, so leave --dtype out")
    if format == "gguf":
        gguf_model.require_package()


def check_exportable(config: ModelConfig, has_adapter: bool, format: str, dtype: str | None = None) -> None:
    """Raise the Error that `export` would, without needing weights."""
    check_format(format, dtype)
    if config.pooling and format not in ("hf", "gguf"):
        raise Error(
            f"the format {format} is for a model that writes text, and this one {config.pooling.job}; "
            "export with the format hf, which merges any adapter"
        )
    if format in _ADAPTER_WRITERS and not has_adapter:
        raise Error(
            f"the format {format} holds a LoRA adapter, and this model has none; "
            "export with the format hf, or train with --lora-rank"
        )
    if _FORMATS[format].entry == llama2c.FILE_NAME:
        llama2c.check_writable(config)
    elif format == "gguf":
        family_of(config)
    else:
        model_type_of(config)


def checked_target(folder: str | os.PathLike[str]) -> Path:
    """Gives the absolute path of a folder that may take an export. Only training writes to a run."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder) or "\0" in str(folder):
        raise Error(f"expected the name of a folder to export to, not {folder!r:.80}")
    target = Path(os.path.abspath(os.path.expanduser(folder)))
    if owner := run_folder.owner_of(target):
        raise Error(f"{target} is part of the run {owner}; export to a folder of its own")
    if run_folder.is_run_folder(target):
        raise Error(f"{target} holds a run or a checkpoint; export to a folder of its own")
    return target


def export(
    model: Model,
    folder: str | os.PathLike[str],
    format: str = "hf",
    dtype: str | None = None,
    *,
    quantize: str | None = None,
    eval_data: Any = None,
    device: str = "auto",
    allow: Iterable[str] = (),
) -> Kept:
    """Writes `model` to `folder`, whole or not at all, and says what it keeps. The model does not change.

    `dtype` is fp32, fp16 or bf16, or q8_0 for gguf. The default is fp32, and fp16 for gguf.
    `quantize` is int4 or int8. An export that rounds is scored on `device`, with its run's held-out examples
    or else `eval_data`. `allow` takes the words of `--allow`.
    """
    request = _Request(format, dtype, None if quantize == "none" else quantize)
    check_format(*request)
    check_exportable(model.config, model.adapter is not None, format, dtype)
    if format == "hf" and request.quantize and (pooling := model.config.pooling):
        other = "" if pooling.labels else ", or with --format gguf"
        raise Error(
            f"in the format hf, --quantize writes for mlx-lm, which loads no model that {pooling.job}; "
            f"for a smaller file, export with --dtype fp16{other}"
        )
    if eval_data is not None and not request.rounds:
        raise Error("--eval-data scores an export that rounds, and this one is exact; use the command eval")
    target = checked_target(folder)
    model.check_arrays()
    with allowing(allow):
        fine_tune = _fine_tune_of(model, eval_data, device, request.rounds)
        try:
            return _export(model, target, request, fine_tune)
        except OccupiedError as error:
            if model.is_stored:
                raise
            # The error may end the script, and its training with it.
            spares = (Path(f"{target}-{number}") for number in itertools.count(2))
            spare = next(each for each in spares if not os.path.lexists(each))
            _export(model, spare, request, fine_tune)
            raise Error(f"{error}. So that this model is not lost, it was written to {spare}") from None


def _fine_tune_of(model: Model, eval_data: Any, device: str, rounds: bool) -> FineTune:
    if not model.run_id and eval_data is None:
        return FineTune.of_model(model)
    from ane_train.runs.scoring import exported_run  # Scoring runs a model, so it cannot be imported first.

    scoring = {"device": device} | ({} if eval_data is None else {"eval_data": eval_data})
    return exported_run.fine_tune_of(model, scoring, rounds)


def _export(model: Model, target: Path, request: _Request, fine_tune: FineTune) -> Kept:
    _refuse_own_source(model, target)
    mapped.check_all(model.parameters.values())
    destination = _destination(model, target, request.format)
    with destination.staged() as staging:
        check = GainCheck(model, fine_tune.base, fine_tune.loss_of, fine_tune.why_no_gain, staging)
        inherited = model_card.heritage(fine_tune)
        # What can refuse the model comes first, as scoring takes time.
        if request.format == "hf":
            _check_tokens_in_transformers(model)
            rounded, kept = _chosen(check, request)
            huggingface.write_model(rounded, staging)
        elif request.format == "gguf":
            header = gguf_model.Header.of(model, target.name, fine_tune.system_prompt, inherited)
            rounded, kept = _chosen(check, request)
            gguf_model.write_model(rounded, header, staging)
            if fine_tune.system_prompt:
                logging.getLogger("ane_train").info(
                    "The file has the run's system prompt, for chats with none"
                )
        elif request.format in _ADAPTER_WRITERS:
            _write_adapter(model, staging, target, request.format, request.dtype or "fp32")
            kept = _checked_adapter(check, request.dtype or "fp32")
        else:
            kept = _write_llama2c(check, request, staging)
        card = model_card.text(model, fine_tune, inherited, request.format, kept)
        (staging / model_card.file_name_in(target)).write_bytes(card.encode(errors="replace"))
        mapped.check_all(model.parameters.values())
        checked_target(target)  # a run may have begun there meanwhile
    model.lineage.exported_as.add(destination.maker())
    return kept


def _chosen(check: GainCheck, request: _Request) -> tuple[RoundedModel, Kept]:
    exact = {"llama2c-q8": "--format llama2c"}.get(request.format, "--dtype fp32")
    return check.choose(
        export_roundings.roundings(check.model, *request),
        export_roundings.finer_roundings(check.model, *request),
        exact + (" with no --quantize" if request.quantize else ""),
    )


def _checked_adapter(check: GainCheck, dtype: str) -> Kept:
    if dtype == "fp32" or not (adapter := check.model.adapter):
        return Kept(dtype)
    stored = {
        name: rounding.rounded(each, dtype).astype("float32") for name, each in adapter.parameters.items()
    }
    return check.judge_adapter(dtype, replace(check.model, adapter=replace(adapter, parameters=stored)))


def _refuse_own_source(model: Model, target: Path) -> None:
    real = target.resolve()
    read_from = {real, real / llama2c.FILE_NAME, real / adapters.BUNDLED_BASE}
    if model.lineage.sources & read_from and Manifest.read(target).present_in(target):
        raise OccupiedError(f"{target} is what this model was loaded from; export to another folder")


def _destination(model: Model, target: Path, format: str) -> Destination:
    entry, run = _FORMATS[format].entry, model.run_id
    own_files: tuple[str, ...] = (
        (entry, modelfile.FILE_NAME) if format == "gguf" else huggingface_tokenizer.FILE_PATTERNS
    )
    own_files += towers.PROCESSOR_FILES if format == "hf" and model.towers else ()

    @functools.cache
    def by_contents() -> str:
        return f"model {fingerprints.of_model(model)}"

    def maker() -> str:
        return f"run {run}" if run else by_contents()

    def is_own(earlier: str) -> bool:
        if earlier in (maker(), *model.lineage.exported_as):
            return True
        return earlier.startswith("model ") and earlier == by_contents()

    return Destination(target, format, entry, {*_MODEL_FILES, *own_files}, maker, is_own)


def _check_tokens_in_transformers(model: Model) -> None:
    files = model.tokenizer_files
    if model_type_of(model.config) != "qwen2" or huggingface_tokenizer.TOKENIZER not in files:
        return
    if not has_qwen2s_rules(huggingface_tokenizer.load_tokenizer(files)):
        stop_unless_allowed(
            "other-tokens",
            "AutoTokenizer applies Qwen2's own rules to any Qwen2 folder, and this tokenizer has others. "
            "Only transformers.PreTrainedTokenizerFast.from_pretrained(folder) will give its ids",
        )


def _write_adapter(model: Model, staging: Path, target: Path, format: str, dtype: str) -> None:
    assert model.adapter
    is_quantised = any(map(is_quantized, model.parameters.values()))
    if not is_quantised and (bits := model.adapter.base_bits):
        in_mlx = f", or give mlx-lm what `mlx_lm.convert -q --q-bits {bits}` makes of the base"
        if format != "mlx" or model.config.network.transposed:  # mlx-lm rounds those along the other axis.
            in_mlx = ""
        stop_unless_allowed(
            "other-base",
            f"the adapter learnt on its base rounded to {bits} bits, so on the unrounded base its outputs "
            f"will differ. To keep them, export with the format hf{in_mlx}",
        )
    if format == "mlx":
        model = bases.with_rows_in_base(model)
    base = bases.for_export(model, staging, target, format)
    if is_quantised and format == "peft" and not (staging / adapters.BUNDLED_BASE).exists():
        stop_unless_allowed(
            "other-base",
            "the adapter belongs to weights that are quantised as in MLX, which PEFT cannot load, and on the "
            "unquantised model its outputs will differ. The formats hf and mlx keep them",
        )
    assert model.adapter
    _ADAPTER_WRITERS[format](model.adapter, model.config, base, staging, dtype)
    huggingface_tokenizer.write_files(model.tokenizer_files, staging)


def _write_llama2c(check: GainCheck, request: _Request, staging: Path) -> Kept:
    model = check.model
    if model.tokenizer_files:
        llama2c_tokenizer.write(
            model.tokenizer_files, model.config.vocab_size, staging / llama2c_tokenizer.FILE_NAME
        )
        huggingface_tokenizer.write_files(model.tokenizer_files, staging)
    rounded, kept = _chosen(check, request)
    scratch = staging / "rounded.safetensors"
    # The writer rounds to the nearest code, which leaves alone a weight that is rounded already.
    written = rounded.as_model(scratch) if rounded.rounding.is_stochastic else model
    llama2c.write_model(written, staging / llama2c.FILE_NAME, quantised=request.format == "llama2c-q8")
    scratch.unlink(missing_ok=True)
    return kept

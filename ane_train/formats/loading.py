"""Reads a model, its configuration, a tokenizer or an adapter from wherever a name points."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ane_train.formats import fingerprints
from ane_train.formats.hf import checkpoint as huggingface
from ane_train.formats.hf import tokenizer as huggingface_tokenizer
from ane_train.formats.hf.quantized_config import Storage
from ane_train.formats.io.files import read_small_file, reading
from ane_train.formats.io.folders import Folder
from ane_train.formats.llama2c import checkpoint as llama2c
from ane_train.formats.llama2c import tokenizer as llama2c_tokenizer
from ane_train.formats.lora import adapters
from ane_train.formats.run import folder as run_folder
from ane_train.formats.run import model as run_model
from ane_train.formats.sources import Source, checkpoint_reader, is_preset, locate
from ane_train.model import PRESETS, Adapter, Model, ModelConfig
from ane_train.model.provenance import Provenance
from ane_train.support.allowances import allowing, stop_unless_allowed
from ane_train.support.errors import Error
from ane_train.tokenizer import sentencepiece
from ane_train.tokenizer.tokenizer import Tokenizer


def load(source: Source, *, seed: int = 42, scratch: bool = False, allow: Iterable[str] = ()) -> Model:
    """Load a preset, a Hugging Face id, a model, adapter or run folder, or a llama2.c or maderix/ANE file.

    A preset gets random weights from `seed`. With `scratch`, any other source does too, and keeps only
    its shape and its tokenizer. `allow` takes the words of `--allow`.
    """
    if is_preset(source):
        return load_base(str(source), seed)
    place = locate(source, PRESETS)
    if not scratch:
        with allowing(allow):
            model = _read_model(place)
        _note_source(model, place)
        return model
    config = _read_config(place, scratch=True)
    model = Model.random(config, seed, place.name if isinstance(place, Folder) else str(place))
    model.tokenizer_files = _tokenizer_of(place)
    model.provenance = Provenance(source=model.name, seed=seed, scratch=True)
    return model


def load_base(source: str, seed: int, revision: str | None = None) -> Model:
    """Loads what a run names as its base. A run stores whole paths, so a preset's name means the preset."""
    if source not in PRESETS:
        return _read_model(locate(source, revision=revision))
    model = Model.random(PRESETS[source], seed, source)
    model.provenance = Provenance(source=source, seed=seed)
    return model


def peek_config(source: Source, scratch: bool = False) -> ModelConfig:
    """Gives the configuration that `load` would give, without loading or downloading the model.

    Until its weights are on this disk, a model counts as tied if its config.json says so. The tokens that
    an exported adapter adds are not counted.
    """
    if is_preset(source):
        return PRESETS[str(source)]
    return _read_config(locate(source, PRESETS), scratch)


def peek_storage(source: Source, scratch: bool = False) -> Storage:
    """How the weights that `load` would give are stored, without reading or downloading them."""
    if scratch or is_preset(source):
        return Storage()
    return _read_storage(locate(source, PRESETS))


def peek_tokenizer(source: Source) -> dict[str, bytes]:
    """Gives the tokenizer's files that `load` would give, which may be none, without reading any weights."""
    return {} if is_preset(source) else _tokenizer_of(locate(source, PRESETS))


def read_adapter(source: Source, model: Model, *, allow: Iterable[str] = ()) -> Adapter:
    """Read a PEFT or mlx-lm adapter, from a folder or the hub, and attach it to `model`."""
    place = locate(source)
    if not isinstance(place, Folder):
        raise Error(f"{place} is a file; give the folder that holds {adapters.CONFIG}")
    was_stored = model.is_stored
    with allowing(allow):
        adapter = _attach_adapter(place, model, is_chosen=True)
    _take_tokens_and_template(place, model)
    _note_source(model, place)
    if was_stored:
        model.mark_stored()
    return adapter


def read_tokenizer(source: Source) -> dict[str, bytes]:
    """Reads tokenizer files from a tokenizer.json, .model or .bin file, a folder or a Hugging Face id."""
    place = locate(source)
    if isinstance(place, Path):
        return _read_tokenizer_file(Folder.on_disk(place.parent), place.name)
    if files := _tokenizer_of(place):
        return files
    raise Error(f"{place.name}: has no tokenizer.json, tokenizer.model or tokenizer.bin")


def _note_source(model: Model, place: Folder | Path) -> None:
    if path := place if isinstance(place, Path) else place.root:
        model.lineage.sources.add(path.resolve())


def _read_config(place: Folder | Path, scratch: bool = False) -> ModelConfig:
    if isinstance(place, Path):
        reader = checkpoint_reader(place)
        with reading(place):
            return reader.read_config(place)
    if run := _run_in(place):
        return run_folder.read_config(run)
    if scratch and huggingface.CONFIG in place.files:  # Its shape must not depend on what is downloaded.
        return huggingface.read_stated_config(place)
    if _has_own_weights(place):
        return huggingface.read_config(place)
    return _read_config(_weights_behind(place), scratch)


def _read_storage(place: Folder | Path) -> Storage:
    if isinstance(place, Path):
        return Storage()
    if run := _run_in(place):
        stored, storage = run_folder.run_of(run).description().model, Storage(is_mapped=True)
        if (base := stored.get("base")) and base["source"] and base["source"] not in PRESETS:
            with suppress(Error, RecursionError):  # Loading the run says what has become of its base.
                storage = peek_storage(base["source"], base["scratch"])
        return replace(storage, rounded_to=stored.get("adapter", {}).get("base_bits"))
    if huggingface.CONFIG in place.files:
        return huggingface.read_storage(place)
    return _read_storage(_weights_behind(place))


def _read_model(place: Folder | Path) -> Model:
    if isinstance(place, Path):
        config, tokenizer_files = _read_config(place), _tokenizer_of(place)
        with reading(place):
            parameters = checkpoint_reader(place).read_parameters(place)
        provenance = Provenance(source=str(place), place=place)
        return Model(config, parameters, str(place), True, tokenizer_files, provenance=provenance)
    if run := _run_in(place):
        return run_model.read_model(run, load_base)
    model = huggingface.read_model(place) if _has_own_weights(place) else _read_model(_weights_behind(place))
    if adapters.CONFIG in place.files:
        _attach_adapter(place, model, is_chosen=_has_own_weights(place))
        model.mark_stored()
        model.name = place.name
        if files := huggingface_tokenizer.read_files(place):
            model.tokenizer_files = huggingface_tokenizer.with_generation_settings(
                files, model.tokenizer_files
            )
    return model


def _run_in(folder: Folder) -> Path | None:
    return folder.root if folder.root and run_folder.is_run_folder(folder.root) else None


def _has_own_weights(folder: Folder) -> bool:
    """Whether the folder holds a whole model. Trainers leave a lone config.json beside an adapter."""
    if adapters.CONFIG in folder.files:
        return huggingface.CONFIG in folder.files and huggingface.has_weights(folder)
    return huggingface.CONFIG in folder.files


def _weights_behind(folder: Folder) -> Folder | Path:
    """Finds the weights of a folder that is no transformers model: an adapter's base, or a llama2.c file."""
    if adapters.CONFIG in folder.files:
        key, name = adapters.read_base_name(folder)
        name, revision = adapters.place_of_base(name, folder), adapters.read_base_revision(folder)
        with reading(f"{folder.place(adapters.CONFIG)}: {key}"):
            base = locate(name, revision=revision)
            if isinstance(base, Folder) and adapters.CONFIG in base.files:
                raise Error(f"{name} is itself an adapter; merge it into its own base first")
        return base
    if llama2c.FILE_NAME in folder.files:
        with reading(folder.place(llama2c.FILE_NAME)):
            return folder.fetch(llama2c.FILE_NAME)
    raise Error(f"{folder.name}: is not a model, adapter or run folder: it has no {huggingface.CONFIG}")


def _attach_adapter(folder: Folder, model: Model, is_chosen: bool) -> Adapter:
    """Attaches an adapter to the model that the user has chosen, or else to the one that it names."""
    if model.adapter:
        raise Error(f"{model.name} already has an adapter; call merge_adapter() before adding another")
    adapter = adapters.read_adapter_for(folder, model)
    _check_base(folder, model, is_chosen)
    model.adapter = adapter
    if adapter.added_rows:
        model.config = replace(model.config, vocab_size=model.config.vocab_size + adapter.added_rows)
    model.revision += 1
    return adapter


def _take_tokens_and_template(folder: Folder, model: Model) -> None:
    """Gives the model the tokenizer beside its adapter, if that only adds to its own."""
    files = huggingface_tokenizer.read_files(folder)
    if not files or (
        model.tokenizer_files and not huggingface_tokenizer.keeps_ids(files, model.tokenizer_files)
    ):
        return
    if model.has_trained_rows or Tokenizer(files).has_chat_template:
        model.tokenizer_files = huggingface_tokenizer.with_generation_settings(files, model.tokenizer_files)


def _check_base(folder: Folder, model: Model, is_chosen: bool) -> None:
    if not (base := adapters.read_base(folder)):
        return
    if not is_chosen:
        fingerprints.as_loaded(model)  # so that `mismatch` finds it remembered
    if mismatch := base.mismatch(model):
        stop_unless_allowed(
            "other-base",
            f"{model.name} is not the base that the adapter {folder.name} was trained on: {mismatch}, "
            "so the outputs will differ too",
        )
    elif model.provenance and not is_chosen:
        model.provenance.made_from = base.made_from


def _tokenizer_of(place: Folder | Path) -> dict[str, bytes]:
    if isinstance(place, Path):
        return _tokenizer_beside(place)
    if run := _run_in(place):
        return run_folder.read_tokenizer(run)
    if files := huggingface_tokenizer.read_files(place):
        with suppress(
            Error
        ):  # A folder may hold a tokenizer alone, or that of a model which is not implemented.
            return huggingface.completed_tokenizer(files, place, huggingface.read_stated_config(place))
        return files
    if llama2c_tokenizer.FILE_NAME in place.files:
        return _read_tokenizer_file(place, llama2c_tokenizer.FILE_NAME)
    if adapters.CONFIG in place.files:
        return _tokenizer_of(_weights_behind(place))
    return {}


def _tokenizer_beside(checkpoint: Path) -> dict[str, bytes]:
    """Reads the first tokenizer that fits in the folder of a one-file model, which names none itself."""
    vocab_size = _read_config(checkpoint).vocab_size
    folder = Folder.on_disk(checkpoint.parent)
    custom = (f"tok{vocab_size}.bin", f"tok{vocab_size}.model")  # as llama2.c names the ones it trains
    usual = (
        huggingface_tokenizer.TOKENIZER,
        llama2c_tokenizer.FILE_NAME,
        huggingface_tokenizer.SENTENCEPIECE,
    )
    for file in (*custom, *usual):
        if file in folder.files:
            files = _read_tokenizer_file(folder, file)
            with reading(folder.place(file)):
                size = huggingface_tokenizer.load_tokenizer(files).get_vocab_size()
            if size <= vocab_size:
                return files
            logging.getLogger("ane_train").warning(
                "%s is not used: it has %d tokens, and the model has %d", folder.place(file), size, vocab_size
            )
    return {}


def _read_tokenizer_file(folder: Folder, file: str) -> dict[str, bytes]:
    if file in (huggingface_tokenizer.TOKENIZER, huggingface_tokenizer.SENTENCEPIECE):
        return huggingface_tokenizer.read_files(folder, file)
    with reading(folder.place(file)):
        content = read_small_file(folder.fetch(file))
        if file.endswith(".json") or content.lstrip().startswith(b'{"'):
            return {huggingface_tokenizer.TOKENIZER: huggingface_tokenizer.checked_tokenizer(content)}
        is_sentencepiece = file.endswith(".model") or sentencepiece.looks_like_model(content)
        return (sentencepiece if is_sentencepiece else llama2c_tokenizer).convert(content)

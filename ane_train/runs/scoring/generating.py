"""Opens the generator with which a model writes the replies that are to be scored."""

from __future__ import annotations

from dataclasses import replace

from ane_train.data import Tokenizer
from ane_train.inference import Generator
from ane_train.inference.request import GENERATOR_OPTIONS
from ane_train.model import Model
from ane_train.options import Options


def open_generator(model: Model, tokenizer: Tokenizer, options: Options) -> Generator:
    """Gives the model the data's tokenizer, so that it stops where the data's replies do."""
    model = replace(model, tokenizer_files=tokenizer.files)
    return Generator(model, **{name: getattr(options, name) for name in GENERATOR_OPTIONS})

"""Trains a byte-level BPE tokenizer for a model that has none."""

import json
import re
from collections.abc import Iterable

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from ane_train.data.tokenizer import Tokenizer
from ane_train.errors import Error

END_OF_TEXT = "<|endoftext|>"
_TURN_START, _TURN_END = "<|im_start|>", "<|im_end|>"
_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# Training time grows with the square of a word's length, so longer runs are cut.
_LONG_RUN = re.compile(r"(\S{128}|\s{128})")
# The library needs a hundred times a text's size to split it into words, so it gets short passages.
_PASSAGE = re.compile(r".{1,1024}\S*", re.DOTALL)


def train_tokenizer(sample: Iterable[str], vocab_size: int, *, chat: bool) -> Tokenizer:
    """At most `vocab_size` tokens; with `chat`, it has the ChatML template. Deterministic."""
    special = [END_OF_TEXT, _TURN_START, _TURN_END] if chat else [END_OF_TEXT]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    if vocab_size < len(alphabet) + len(special):
        raise Error(
            f"a byte-level tokenizer needs {len(alphabet) + len(special)} tokens, but the model's "
            f"vocabulary has {vocab_size}; give --tokenizer, or data in token files"
        )
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=special,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    parts = (part for text in sample for part in text.split(END_OF_TEXT))
    pieces = (piece for part in parts for run in _LONG_RUN.split(part) for piece in _PASSAGE.findall(run))
    backend.train_from_iterator(pieces, trainer)

    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": END_OF_TEXT,
        "pad_token": END_OF_TEXT,
        "clean_up_tokenization_spaces": False,
    }
    if chat:
        config |= {"eos_token": _TURN_END, "chat_template": _CHATML}
    return Tokenizer(
        {
            "tokenizer.json": backend.to_str().encode(),
            "tokenizer_config.json": json.dumps(config, indent=2).encode(),
        }
    )

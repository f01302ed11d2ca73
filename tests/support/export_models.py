"""Small models and tokenizers to export."""

import importlib.util
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from support.checkpoints import CORPUS
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from ane_train import Model
from ane_train.model import PRESETS

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|begin|>"]
WORLD_TEXT = (
    "In 1848, Zoë's café sold 1234567 crêpes at €3.50 (½ price!); I'LL say they've naïve tastes.\r\n\r\n"
    "  Größe: ٣٤٥ m², Ελλάδα, Москва, 日本語のテキスト、한국어 🙂👩‍👩‍👧🇫🇷 "
    "camelCaseWord HTTPServer\t\tx = a/b;//\n/c \n"
)


def split_by(pattern, **how):
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), **{"behavior": "isolated"} | how),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )


def byte_level_files(pre_tokenizer=None, size=320, *, start=False, template=CHATML, **model_settings):
    """A tokenizer whose merges cross every boundary between words, so that a wrong cut changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    pairs = [WORLD_TEXT[index : index + 3] for index in range(len(WORLD_TEXT))]
    tokenizer.train_from_iterator([*CORPUS[:6000].splitlines(keepends=True), *pairs * 5], trainer)
    tokenizer.pre_tokenizer = pre_tokenizer or pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if start:
        tokenizer.post_processor = processors.TemplateProcessing("<|begin|> $A", None, [("<|begin|>", 3)])
    description = json.loads(tokenizer.to_str())
    description["model"] |= model_settings
    settings = {"eos_token": "<|endoftext|>", "bos_token": "<|begin|>", "chat_template": template}
    return as_files(tokenizer=description, tokenizer_config=settings)


def as_files(**objects):
    return {f"{name}.json": json.dumps(value).encode() for name, value in objects.items()}


def small_model(tokenizer_files, vocab_size=320, **shape):
    shape = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "head_dim": 8} | shape
    model = Model.random(replace(PRESETS["tiny"], vocab_size=vocab_size, **shape))
    model.tokenizer_files = tokenizer_files
    return model


def with_trained_adapter(model, rank=8, alpha=16, deviation=0.05, **placement):
    model.add_adapter(rank, alpha, **placement)
    buffer = model.trainable().buffer
    buffer[:] = np.random.default_rng(1).normal(0, deviation, buffer.size)
    return model


def always_saying(model, token):
    """Makes `token` the model's only prediction."""
    for name, weight in model.parameters.items():
        if weight.ndim == 2:
            weight[:] = 0.1 if "embed_tokens" in name else 0
    model.parameters["model.embed_tokens.weight"][token] = 1
    return model


def published_template(name):
    """One of the models' chat templates of which TRL has a copy."""
    return (Path(importlib.util.find_spec("trl").origin).parent / f"chat_templates/{name}.jinja").read_text()


def reciting(files, pieces):
    """A model that answers any prompt with these pieces, each of which becomes a token, and then stops."""
    tokenizer = Tokenizer.from_buffer(files["tokenizer.json"])
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for piece in pieces])
    ids = [*map(tokenizer.token_to_id, pieces), tokenizer.token_to_id("<|endoftext|>")]
    files = files | {"tokenizer.json": tokenizer.to_str().encode()}
    model = small_model(files, tokenizer.get_vocab_size(), tie_word_embeddings=False)
    for weight in model.parameters.values():
        weight[:] = weight.ndim == 1
    table, head = model.parameters["model.embed_tokens.weight"], model.parameters["lm_head.weight"]
    table[:, 0] = 1
    table[ids[:-1]] = np.eye(32)[1 : len(ids)]
    head[ids] = 4 * np.eye(32)[: len(ids)]
    return model

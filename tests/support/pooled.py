"""Decoders with a pooled head in transformers, and packed batches for them."""

import numpy as np
import torch
import transformers
from support.models import random_reference

from ane_train.data import Batch

LABELS = ("bug", "billing", "other")


def random_classifier(kind="llama", labels=LABELS, **settings):
    """The family's class for sequence classification, around the layers of `random_reference`."""
    writer = random_reference(kind, **settings)
    config = writer.config
    config.id2label, config.label2id = dict(enumerate(labels)), {name: i for i, name in enumerate(labels)}
    reference = transformers.AutoModelForSequenceClassification.from_config(
        config, attn_implementation="eager"
    )
    reference.base_model.load_state_dict(writer.base_model.state_dict())
    with torch.no_grad():
        reference.score.weight.normal_(0, 0.1, generator=torch.Generator().manual_seed(1))
    return reference.float().eval()


def packed(lengths_by_row, seq_len, vocabulary=320, seed=0):
    """Gives a batch with examples of these lengths, and each example's tokens."""
    tokens, segments = np.zeros((2, len(lengths_by_row), seq_len + 1), np.int32)
    random, examples = np.random.default_rng(seed), []
    for row, lengths in enumerate(lengths_by_row):
        for number, (length, end) in enumerate(zip(lengths, np.cumsum(lengths), strict=True), 1):
            examples.append(random.integers(1, vocabulary, length))
            tokens[row, end - length : end], segments[row, end - length : end] = examples[-1], number
    return Batch(tokens, None, segments, examples=len(examples)), examples


def one_by_one(run, examples):
    return torch.cat([run(torch.as_tensor(example)[None]) for example in examples])

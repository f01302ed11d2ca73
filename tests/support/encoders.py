"""Small encoders in transformers, their tokenizers, and comparisons of packed batches with them."""

import json
from dataclasses import replace

import numpy as np
import tokenizers
import torch
import transformers
from support.gradients import gradients_of, relative_errors
from support.models import random_reference
from support.pooled import LABELS

import ane_train
from ane_train.data import Batch, Tokenizer
from ane_train.model.architectures import ENCODERS
from ane_train.runtime.pooling import example_places
from ane_train.tokenizer.whole_texts import encode_whole

_SHAPE = {
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "vocab_size": 320,
    "max_position_embeddings": 130,
    "pad_token_id": 0,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 2),
}
WORDS = ["my", "card", "is", "lost", "where", "money", "query", ":", "the", "bank", "was", "late", "##s"]


def random_encoder(kind="bert", auto=transformers.AutoModelForSequenceClassification, **overrides):
    """An fp32 model with uneven norm weights and biases."""
    settings = _SHAPE | ENCODERS[kind].example | {"id2label": dict(enumerate(LABELS))} | overrides
    config = transformers.AutoConfig.for_model(kind, **settings)
    reference, random = (
        auto.from_config(config, attn_implementation="eager"),
        torch.Generator().manual_seed(0),
    )
    with torch.no_grad():
        for name, parameter in reference.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(0, 0.2, generator=random)
            elif parameter.ndim == 1:
                parameter.uniform_(0.5, 1.5, generator=random)
            else:
                parameter.normal_(0, parameter.shape[1] ** -0.5, generator=random)
    return reference.float().eval()


def save_tokenizer(folder, kind="bert"):
    """Writes the family's kind of tokenizer.json, and no settings, as the oldest checkpoints have it."""
    if kind != "bert":
        backend = tokenizers.ByteLevelBPETokenizer()
        backend.train_from_iterator(
            [" ".join(WORDS * 2)] * 2, special_tokens=["<pad>", "<s>", "</s>", "<unk>", "<mask>"]
        )
        backend.post_processor = tokenizers.processors.RobertaProcessing(
            ("</s>", 2), ("<s>", 1), add_prefix_space=False
        )
        if kind not in ENCODERS:  # As in Qwen3-Embedding, the token that pads also ends each text.
            backend.post_processor = tokenizers.processors.TemplateProcessing(
                "$A <pad>", "$A $B <pad>", [("<pad>", 0)]
            )
        elif kind == "modernbert":
            backend.add_special_tokens(["[PAD]"])
    else:
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
        backend = tokenizers.BertWordPieceTokenizer({token: index for index, token in enumerate(tokens)})
    backend.save(str(folder / "tokenizer.json"))


def save_embedding_model(
    folder, kind="bert", mode="mean", normalize=True, default_prompt_name=None, **settings
):
    """Writes a folder as sentence-transformers does, around the family's bare class."""
    if kind in ENCODERS:
        random_encoder(kind, transformers.AutoModel, **settings).save_pretrained(folder)
    else:
        random_reference(kind, **settings).base_model.save_pretrained(folder)
    save_tokenizer(folder, kind)
    kinds = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if normalize else {})
    (folder / "1_Pooling").mkdir()
    files = {
        "modules.json": [
            {"name": name, "path": path, "type": f"sentence_transformers.models.{name}"}
            for name, path in kinds.items()
        ],
        "1_Pooling/config.json": {"embedding_dimension": 48, "pooling_mode": mode},
        "config_sentence_transformers.json": {
            "prompts": {"query": "query: "},
            "default_prompt_name": default_prompt_name,
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "pad_token": "[PAD]" if kind == "bert" else "<pad>",
        },
    }
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    return folder


def batch_of(model, texts_by_row, seq_len):
    """Packs texts, or pairs of them, as the model's own tokenizer reads them."""
    tokens, segments, types = np.zeros((3, len(texts_by_row), seq_len + 1), np.int32)
    for row, texts in enumerate(texts_by_row):
        end = 0
        for number, whole in enumerate(encode_whole(Tokenizer(model.tokenizer_files), texts), 1):
            own = row, slice(end, end := end + whole.length)
            tokens[own], segments[own], types[own] = whole.ids, number, whole.types
    return Batch(tokens, segments[:, :-1] != 0, segments, token_types=types if types.any() else None)


def logits_one_by_one(reference, batch):
    found = []
    for row, segments in enumerate(batch.segments):
        for number in range(1, segments.max() + 1):
            given = {"input_ids": batch.tokens}
            if batch.token_types is not None:
                given["token_type_ids"] = batch.token_types
            inputs = {
                name: torch.as_tensor(each[row, segments == number]).long()[None]
                for name, each in given.items()
            }
            found.append(reference(**inputs).logits)
    return torch.cat(found)


def errors_against(reference, model, batch, **options):
    """Gives the relative error of the logits, and of each gradient of a random mixture of them."""
    places = example_places(replace(batch, mask=batch.segments[:, :-1] != 0))
    expected = logits_one_by_one(reference, batch)
    directions = np.random.default_rng(1).standard_normal(expected.shape).astype(np.float32)
    reference.zero_grad()
    (-(torch.as_tensor(directions) * expected).sum()).backward()
    weights = np.zeros((*places.shape, directions.shape[1]), np.float32)
    weights[places] = directions
    with ane_train.Trainer(model, batch_size=len(places), seq_len=places.shape[1], **options) as trainer:
        outputs = trainer.logprobs(batch)[places]
        _, ours = trainer.loss_and_grads(batch, weights=weights)
    theirs = {name.replace(".modules_to_save", ""): each for name, each in gradients_of(reference).items()}
    # A softmax ignores the keys' bias, so its true gradient is 0 and has no relative error.
    for name in [name for name in theirs if name.endswith("key.bias")]:
        assert np.linalg.norm(ours.pop(name)) < 0.02 * np.linalg.norm(theirs[name.replace("key", "value")])
        del theirs[name]
    expected = expected.detach().numpy()
    return np.linalg.norm(outputs - expected) / np.linalg.norm(expected), relative_errors(ours, theirs)

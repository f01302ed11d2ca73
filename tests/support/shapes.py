"""Large models, for tests that need their shapes and never hold their weights."""

from dataclasses import replace

from ane_train.formats.hf.config import parse_config
from ane_train.model import PRESETS

# Llama 3's shape, with Llama 2's constants so that llama2.c's formats take it too.
LLAMA_8B = replace(
    PRESETS["tiny"],
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    vocab_size=128256,
    tie_word_embeddings=False,
    residual_scale=1.0,
)

QWEN_27B = parse_config(
    {
        "model_type": "qwen3_5_text",
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
        "vocab_size": 248320,
        "tie_word_embeddings": False,
    }
)

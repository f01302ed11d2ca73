"""Named shapes that start from random weights."""

from dataclasses import replace

from ane_train.model.config import ModelConfig, deepnet_scale


def _llama(width: int, inner: int, layers: int, heads: int, vocabulary: int = 32000) -> ModelConfig:
    return ModelConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        head_dim=width // heads,
        vocab_size=vocabulary,
        residual_scale=deepnet_scale(layers),
    )


_QWEN3_06B = replace(
    _llama(1024, 3072, 28, 16, vocabulary=151936),
    model_type="qwen3",
    num_key_value_heads=8,
    head_dim=128,
    max_position_embeddings=40960,
    rms_norm_eps=1e-6,
    rope_theta=1e6,
    qk_norm=True,
)

PRESETS: dict[str, ModelConfig] = {
    "tiny": _llama(128, 384, 4, 4, vocabulary=2048),
    "stories15m": _llama(288, 768, 6, 6),
    "stories42m": _llama(512, 1376, 8, 8),
    "stories110m": _llama(768, 2048, 12, 12),
    "qwen3-0.6b": _QWEN3_06B,
    "qwen3_06b": _QWEN3_06B,
}

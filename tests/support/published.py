"""The settings of published models that decide their shape and mathematics, as config.json spells them."""

FULL, SLIDING = "full_attention", "sliding_attention"


def sizes(model_type, width, inner, layers, heads, kv_heads, vocabulary, **settings):
    return {
        "model_type": model_type,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        **settings,
    }


_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
_MINISTRAL_ROPE = {
    "beta_fast": 32.0, "beta_slow": 1.0, "factor": 16.0, "llama_4_scaling_beta": 0.1, "mscale": 1.0,
    "mscale_all_dim": 1.0, "original_max_position_embeddings": 16384, "rope_theta": 1e6, "rope_type": "yarn",
    "type": "yarn",
}  # fmt: skip
_PHI = {
    "auto_map": {
        "AutoConfig": "configuration_phi3.Phi3Config",
        "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM",
        "AutoTokenizer": "Xenova/gpt-4o",
    },
    "original_max_position_embeddings": 4096,
    "embd_pdrop": 0.0,
    "resid_pdrop": 0.0,
}
# The lists have the published length, and made-up values.
_LONGROPE = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [1.0 + n for n in range(48)]}
_GEMMA4 = {
    "head_dim": 256, "global_head_dim": 512, "hidden_size_per_layer_input": 256, "sliding_window": 512,
    "final_logit_softcapping": 30.0, "attention_k_eq_v": False, "enable_moe_block": False,
    "vocab_size_per_layer_input": 262144, "num_global_key_value_heads": None,
    "rope_parameters": {
        FULL: {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
        SLIDING: {"rope_theta": 1e4, "rope_type": "default"},
    },
}  # fmt: skip
_QWEN35 = {
    "head_dim": 256, "attn_output_gate": True, "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128, "linear_num_key_heads": 16, "linear_value_head_dim": 128,
    "mlp_only_layers": [], "mtp_num_hidden_layers": 1, "mamba_ssm_dtype": "float32",
    "rope_parameters": {
        "mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default",
        "rope_theta": 10000000, "partial_rotary_factor": 0.25,
    },
}  # fmt: skip

PUBLISHED = {
    "Qwen2.5 1.5B, YaRN": sizes("qwen2", 1536, 8960, 28, 12, 2, 151936, rope_theta=1e6, rope_scaling=_YARN),
    "Gemma 3 4B": {
        "model_type": "gemma3",
        "text_config": {
            "model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240,
            "num_hidden_layers": 34, "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
            "sliding_window": 1024,
        },
    },
    "Gemma 4 E2B": {
        "model_type": "gemma4",
        "text_config": sizes(
            "gemma4_text", 1536, 6144, 35, 8, 1, 262144, layer_types=[*[SLIDING] * 4, FULL] * 7,
            num_kv_shared_layers=20, use_double_wide_mlp=True, **_GEMMA4,
        ),
    },
    "Gemma 4 E4B": sizes(
        "gemma4_text", 2560, 10240, 42, 8, 2, 262144, layer_types=[*[SLIDING] * 5, FULL] * 7,
        num_kv_shared_layers=18, **_GEMMA4,
    ),
    "Qwen3.5 0.8B": {
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "text_config": sizes(
            "qwen3_5_text", 1024, 3584, 24, 8, 2, 248320, linear_num_value_heads=16, tie_word_embeddings=True,
            **_QWEN35,
        ),
    },
    "Qwen3.5 9B": sizes("qwen3_5_text", 4096, 12288, 32, 16, 4, 248320, linear_num_value_heads=32, **_QWEN35),
    "Mistral 7B v0.1": sizes("mistral", 4096, 14336, 32, 32, 8, 32000, sliding_window=4096, rope_theta=1e4),
    "Ministral 8B": sizes(
        "ministral", 4096, 12288, 36, 32, 8, 131072, head_dim=128, sliding_window=32768, rope_theta=1e8,
        layer_types=[FULL, SLIDING, SLIDING, SLIDING] * 9, architectures=["MinistralForCausalLM"],
    ),
    "Ministral 3 3B": {
        "model_type": "mistral3",
        "text_config": sizes(
            "ministral3", 3072, 9216, 26, 32, 8, 131072, head_dim=128, rope_parameters=_MINISTRAL_ROPE,
            tie_word_embeddings=True, sliding_window=None,
        ),
    },
    "SmolLM3 3B": sizes(
        "smollm3", 2048, 11008, 36, 16, 4, 128256, rope_theta=5e6, no_rope_layers=[1, 1, 1, 0] * 9,
        use_sliding_window=False, sliding_window=None, max_window_layers=28, layer_types=[FULL] * 36,
    ),
    "Phi-3 mini 4k": sizes("phi3", 3072, 8192, 32, 32, 32, 32064, sliding_window=2047, **_PHI),
    "Phi-4 mini": sizes(
        "phi3", 3072, 8192, 32, 24, 8, 200064, partial_rotary_factor=0.75, rope_scaling=_LONGROPE,
        max_position_embeddings=131072, sliding_window=262144, tie_word_embeddings=True, lm_head_bias=False,
        **_PHI,
    ),
}  # fmt: skip

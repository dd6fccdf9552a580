"""The sizes of the models, as their published configurations give them."""

from __future__ import annotations

from typing import Any

Config = dict[str, Any]


def decoder(kind: str, *sizes: int, **rest: Any) -> Config:
    """`sizes` are the layers, the width, the MLP's, the heads, the key heads and the vocabulary."""
    names = "num_hidden_layers", "hidden_size", "intermediate_size"
    names += "num_attention_heads", "num_key_value_heads", "vocab_size"
    return {
        "architectures": [kind.title().replace("_", "") + "ForCausalLM"],
        "model_type": kind,
        "dtype": "bfloat16",
        "max_position_embeddings": 32_768,
        **dict(zip(names, sizes, strict=True)),
        **rest,
    }


TIED = {"tie_word_embeddings": True}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
TRANSFORMERS = {
    "Qwen/Qwen2.5-1.5B": decoder("qwen2", 28, 1536, 8960, 12, 2, 151_936, **TIED),
    "Qwen/Qwen3-4B-Instruct-2507": decoder(
        "qwen3", 36, 2560, 9728, 32, 8, 151_936, head_dim=128, **TIED
    ),
    "Qwen/Qwen3-30B-A3B": decoder(
        "qwen3_moe", 48, 2048, 6144, 32, 4, 151_936, head_dim=128, norm_topk_prob=True, **EXPERTS
    ),
    "Qwen/Qwen2-Audio-7B-Instruct": {
        "architectures": ["Qwen2AudioForConditionalGeneration"],
        "model_type": "qwen2_audio",
        "vocab_size": 156_032,
        "ignore_index": -100,
        "audio_config": {"model_type": "qwen2_audio_encoder"},  # its defaults are Whisper large's
        "text_config": decoder("qwen2", 32, 4096, 11_008, 32, 32, 156_032),
    },
    "NousResearch/Llama-3.2-1B": decoder("llama", 16, 2048, 8192, 32, 8, 128_256, **TIED),
    "meta-llama/Llama-3.2-3B-Instruct": decoder("llama", 28, 3072, 8192, 24, 8, 128_256, **TIED),
    "meta-llama/Llama-3.1-8B": decoder("llama", 32, 4096, 14_336, 32, 8, 128_256),
    "BAAI/bge-reranker-v2-gemma": decoder(
        "gemma", 18, 2048, 16_384, 8, 1, 256_000, head_dim=256, **TIED
    ),
}


def clip_text(kind: str, layers: int, width: int, activation: str) -> Config:
    return {
        "architectures": [kind],
        "model_type": "clip_text_model",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": width // 64,
        "projection_dim": width,
        "hidden_act": activation,
    }


SDXL_SCHEDULER = "EulerDiscreteScheduler"
SDXL = {
    "model_index.json": {"scheduler": ["diffusers", SDXL_SCHEDULER]},
    "scheduler/scheduler_config.json": {"_class_name": SDXL_SCHEDULER},
    "text_encoder/config.json": clip_text("CLIPTextModel", 12, 768, "quick_gelu"),
    "text_encoder_2/config.json": clip_text("CLIPTextModelWithProjection", 32, 1280, "gelu"),
    "vae/config.json": {
        "_class_name": "AutoencoderKL",
        "block_out_channels": [128, 256, 512, 512],
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
        "layers_per_block": 2,
        "sample_size": 1024,
    },
    "unet/config.json": {
        "_class_name": "UNet2DConditionModel",
        "block_out_channels": [320, 640, 1280],
        "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
        "transformer_layers_per_block": [1, 2, 10],
        "attention_head_dim": [5, 10, 20],
        "cross_attention_dim": 2048,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
        "use_linear_projection": True,
        "sample_size": 128,
    },
}


def llama_shapes(config: Config) -> dict[str, list[int]]:
    """The weights of a checkpoint in transformers' format."""
    width, inner, words = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    block = {
        "input_layernorm": [width],
        "self_attn.q_proj": [width, width],
        "self_attn.k_proj": [keys, width],
        "self_attn.v_proj": [keys, width],
        "self_attn.o_proj": [width, width],
        "post_attention_layernorm": [width],
        "mlp.gate_proj": [inner, width],
        "mlp.up_proj": [inner, width],
        "mlp.down_proj": [width, inner],
    }
    shapes = {"model.embed_tokens.weight": [words, width], "model.norm.weight": [width]}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in block.items()}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = [words, width]
    return shapes

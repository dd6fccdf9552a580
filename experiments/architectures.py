"""Many real architectures at small sizes, with real weights and on `meta`, beside the oracle."""

from __future__ import annotations

import functools
import sys
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch import nn

import inspector
from experiments.common import Factory, compare, write_table

BATCH, SEQ, VOCAB = 2, 48, 512

# transformers maps these names onto each configuration's own.
SMALL = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 128,
    "use_cache": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
TWO_STACKS = {
    "d_model": 64,
    "decoder_start_token_id": 1,
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 128 for side in ("encoder", "decoder")},
}
T5 = {"d_kv": 16, "d_ff": 128, "num_decoder_layers": 2, "decoder_start_token_id": 0}
WAVEFORM = {
    "conv_dim": (32,) * 7,
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 4,
}
EXPERTS = {**GROUPED, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}

TRANSFORMERS: dict[str, dict[str, dict[str, Any]]] = {
    "decoder": {
        "GPT2LMHeadModel": {},
        "LlamaForCausalLM": GROUPED,
        "MistralForCausalLM": {**GROUPED, "sliding_window": 16},
        "Qwen3ForCausalLM": GROUPED,
        "Gemma2ForCausalLM": GROUPED,
        "Phi3ForCausalLM": {},
        "GPTNeoXForCausalLM": {},
        "OPTForCausalLM": {"ffn_dim": 128, "word_embed_proj_dim": 64},
        "BloomForCausalLM": {},
        "FalconForCausalLM": {},
        "GPTJForCausalLM": {"rotary_dim": 8},
    },
    "encoder": {
        "BertForMaskedLM": {},
        "RobertaForMaskedLM": {},
        "DistilBertForMaskedLM": {"hidden_dim": 128},
        "AlbertForMaskedLM": {"embedding_size": 32},
        "DebertaV2ForMaskedLM": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
        "ModernBertForMaskedLM": {},
        "LongformerForMaskedLM": {"attention_window": 16},
        "FNetForMaskedLM": {},
    },
    "encoder-decoder": {
        "T5ForConditionalGeneration": T5,
        "BartForConditionalGeneration": TWO_STACKS,
        "PegasusForConditionalGeneration": TWO_STACKS,
        "M2M100ForConditionalGeneration": TWO_STACKS,
    },
    "mixture of experts": {
        "MixtralForCausalLM": {**GROUPED, "num_local_experts": 4},
        "Qwen3MoeForCausalLM": EXPERTS,
        "OlmoeForCausalLM": {"num_experts": 4, "num_experts_per_tok": 2},
        "SwitchTransformersForConditionalGeneration": {
            **T5,
            "num_experts": 4,
            "num_sparse_encoder_layers": 1,
            "num_sparse_decoder_layers": 1,
        },
    },
    "state space": {
        "MambaForCausalLM": {"state_size": 8},
        "Mamba2ForCausalLM": {"num_heads": 8, "head_dim": 16, "n_groups": 1, "state_size": 8},
        "FalconMambaForCausalLM": {"state_size": 8},
        "RwkvForCausalLM": {},
    },
    "speech": {
        "WhisperForConditionalGeneration": {**TWO_STACKS, "max_source_positions": 50},
        "Wav2Vec2ForCTC": WAVEFORM,
        "HubertForCTC": WAVEFORM,
        "WavLMForCTC": WAVEFORM,
    },
}  # fmt: skip

TIMM = {
    "CNN": ("resnet18", "efficientnet_b0", "convnext_atto", "regnety_002", "nf_regnet_b0"),
    "vision transformer": (
        "vit_tiny_patch16_224",
        "swin_tiny_patch4_window7_224",
        "mobilevit_xxs",
        "xcit_nano_12_p16_224",
    ),
}
TORCHVISION = {
    "CNN": ("resnet50", "densenet121", "mobilenet_v3_small", "shufflenet_v2_x0_5", "squeezenet1_1"),
    "vision transformer": ("vit_b_32", "swin_v2_t"),
}


class Classifier(nn.Module):
    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.body(images), labels)


def transformer(name: str, fields: dict[str, Any]) -> Any:
    cls = getattr(transformers, name)
    model = cls(cls.config_class(**{**SMALL, **fields})).train()
    tokens = torch.randint(3, VOCAB, (BATCH, SEQ))
    inputs = {
        "input_ids": tokens,
        "input_values": torch.randn(BATCH, 24_000),
        "input_features": torch.randn(BATCH, 80, 100),
    }
    return model, (), {model.main_input_name: inputs[model.main_input_name], "labels": tokens}


def image_model(build: Any, name: str) -> Any:
    side = 224 if any(word in name for word in ("vit_", "swin", "xcit")) else 96
    inputs = (torch.randn(BATCH, 3, side, side), torch.randint(1000, (BATCH,)))
    return Classifier(build(name)).train(), inputs, {}


def architectures() -> list[tuple[str, str, str, Factory]]:
    found: list[tuple[str, str, str, Factory]] = [
        ("transformers", family, name, functools.partial(transformer, name, fields))
        for family, models in TRANSFORMERS.items()
        for name, fields in models.items()
    ]
    for library, build, families in (
        ("timm", timm.create_model, TIMM),
        ("torchvision", torchvision.models.get_model, TORCHVISION),
    ):
        for family, names in families.items():
            found += [(library, family, n, functools.partial(image_model, build, n)) for n in names]
    return found


def without_weights(factory: Factory, real: dict[str, Any]) -> dict[str, Any]:
    """The same model with its weights on `meta`, against its figures with real ones."""
    torch.manual_seed(0)
    model, args, kwargs = factory()
    twins = {
        weight: nn.Parameter(weight.detach().to("meta"), weight.requires_grad)
        for weight in model.parameters()
    }
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, twins[weight])
    try:
        profile = inspector.inspect(model, args, kwargs, device="cpu", timing=False)
    except inspector.InspectorError as error:
        return {"meta": "needs values" if "reads the values" in str(error) else "refused"}
    if profile.unmeasured:
        return {"meta": "estimate"}
    return {
        "meta": "measured",
        "meta_held_difference_bytes": profile.held_bytes - real["held_bytes"],
        "meta_peak_difference_bytes": profile.peak_bytes - real["peak_bytes"],
    }


def main() -> None:
    rows = []
    for library, family, name, factory in architectures():
        print(name, file=sys.stderr)
        real = compare(factory)
        rows.append(
            {
                "library": library,
                "family": family,
                "model": name,
                **real,
                **without_weights(factory, real),
            }
        )
    write_table("architectures", rows)


if __name__ == "__main__":
    main()

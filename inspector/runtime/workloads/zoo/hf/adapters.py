"""LoRA and quantized weights, as PEFT and transformers set them up by default."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from inspector.results.errors import InspectorError, describe
from inspector.runtime.workloads.zoo.common import library

ADAPTER_OPTIONS = ("lora", "quantize")
_QUANTIZED = ("nf4", "int8")
_OUTLIER_THRESHOLD = 6.0


@dataclass(frozen=True)
class Adapters:
    lora: int | None = None
    quantize: str | None = None

    def __post_init__(self) -> None:
        if self.lora is not None and not (type(self.lora) is int and self.lora > 0):
            raise InspectorError(f"LoRA's rank cannot be {self.lora!r}. Give one such as 16.")
        if self.quantize not in (None, *_QUANTIZED):
            raise InspectorError(f"Cannot quantize to {self.quantize!r}. Use nf4 or int8.")
        if self.lora:
            library("peft", "--lora's adapters")
        if self.quantize:
            library("bitsandbytes", "--quantize's layers")

    def __bool__(self) -> bool:
        return bool(self.lora or self.quantize)

    def quantize_layers(self, model: Any, dtype: torch.dtype | None) -> None:
        """Quantize the linear layers that transformers would. They shrink when moved to a device.

        That is all but the output layer, and those that the model wants in float32, as T5 does.
        """
        if self.quantize is None:
            return
        conv1d = library("transformers.pytorch_utils", "hf: targets").Conv1D
        kept = _output_layer(model)
        precise = tuple(getattr(model, "_keep_in_fp32_modules", None) or ())
        for name, old in list(model.named_modules()):
            if type(old) in (nn.Linear, conv1d) and old is not kept and not name.endswith(precise):
                parent, _, attribute = name.rpartition(".")
                new = self._quantized(old, isinstance(old, conv1d), dtype or old.weight.dtype)
                setattr(model.get_submodule(parent), attribute, new)
        # PEFT chooses its layers by this.
        setattr(model, f"is_loaded_in_{4 if self.quantize == 'nf4' else 8}bit", True)

    def _quantized(self, old: Any, is_transposed: bool, dtype: torch.dtype) -> nn.Module:
        layers = library("bitsandbytes", "--quantize's layers").nn
        weight = old.weight.data.t().contiguous() if is_transposed else old.weight.data
        sizes = weight.shape[1], weight.shape[0], old.bias is not None
        if self.quantize == "nf4":
            options = {"quant_type": "nf4", "compress_statistics": False}
            new = layers.Linear4bit(*sizes, compute_dtype=dtype, device="meta", **options)
            new.weight = layers.Params4bit(weight.to(dtype), False, module=new, **options)
        else:
            options = {"has_fp16_weights": False}
            new = layers.Linear8bitLt(
                *sizes, threshold=_OUTLIER_THRESHOLD, device="meta", **options
            )
            new.weight = layers.Int8Params(weight.to(dtype), False, **options)
        new.bias = old.bias
        return new

    def add_lora(self, model: nn.Module) -> nn.Module:
        """Add LoRA to every linear layer but the output layer.

        For QLoRA, PEFT first raises the weights that are not quantized to float32.
        """
        if not self.lora:
            return model
        peft = library("peft", "--lora's adapters")
        config = peft.LoraConfig(r=self.lora, target_modules="all-linear")
        try:
            if self.quantize:
                model = peft.prepare_model_for_kbit_training(
                    model, use_gradient_checkpointing=False
                )
            return peft.get_peft_model(model, config).train()
        except Exception as error:
            raise InspectorError(
                f"PEFT could not add LoRA to {type(model).__name__} ({describe(error)}). Add it in "
                "a factory of your own, with the layers that you want."
            ) from error


def _output_layer(model: Any) -> nn.Module | None:
    linear = [module for module in model.modules() if isinstance(module, nn.Linear)]
    head = model.get_output_embeddings()
    return head if head is not None or model is model.base_model else next(reversed(linear), None)

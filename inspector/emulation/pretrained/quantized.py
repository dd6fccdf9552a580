"""The tensors of a quantized checkpoint, in its own format, from its config alone."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from inspector.emulation.pretrained import checkpoints, placeholders
from inspector.emulation.pretrained.loads import PretrainedLoad
from inspector.emulation.pretrained.propagation import Propagation
from inspector.patching import Function, replace_on_import
from inspector.results.errors import InspectorError

StateDict = dict[str, Tensor]

_MXFP4_BLOCK = 32  # so many weights of 4 bits share a scale of 8
_BNB_BLOCK, _BNB_NESTED_BLOCK = 64, 256
_FP8_SCALES = "_scale_inv"


def of_transformers(
    load: PretrainedLoad, model: Any, quantizer: Any, convert: Callable[[], object]
) -> StateDict:
    """`model` is on `meta`, and unquantized until `convert` has the quantizer change its layers."""
    method = _method(quantizer)
    if method not in (*_FORMATS, "fp8"):
        raise _unknown_format(load, method)
    plain = checkpoints.from_model(model)
    with Propagation():  # the loader leaves what is not quantized in the dtype of the files
        for name, each in plain.items():
            if load.stored_dtype and each.dtype is model.dtype:
                plain[name] = each.to(load.stored_dtype)
    if method == "fp8":  # with `dequantize`, no layer tells its format
        tensors = _fp8(plain, model, quantizer)
        convert()
        return tensors
    convert()
    with torch.device("cpu"):
        return checkpoints.as_stored(model, _FORMATS[method](plain, model, quantizer, load))


def of_diffusers(load: PretrainedLoad, model: Any, quantizer: Any) -> StateDict:
    """`model` has its quantized layers."""
    if (method := _method(quantizer)) != "bitsandbytes":
        raise _unknown_format(load, method)
    return _bitsandbytes(checkpoints.like_model(model), model, quantizer, load)


def _method(quantizer: Any) -> str:
    method = quantizer.quantization_config.quant_method
    return str(getattr(method, "value", method))


def _unknown_format(load: PretrainedLoad, method: str) -> InspectorError:
    return load.refuse(
        f"it is stored quantized by {method}, and only its files have the shapes",
        "Download them, or name the unquantized model and pass a quantization_config",
    )


def _fp8(plain: StateDict, model: Any, quantizer: Any) -> StateDict:
    """One byte for each weight, and a scale for each block of them."""
    layers, quantizer = copy.deepcopy(model), copy.deepcopy(quantizer)
    quantizer.quantization_config.dequantize = False
    quantizer._process_model_before_weight_loading(layers)
    weights, scales, others = dict(plain), {}, {}
    for name, each in layers.state_dict().items():
        if name.endswith(_FP8_SCALES):
            scales[name.removesuffix(_FP8_SCALES)] = placeholders.zeros(each.shape, each.dtype)
        elif name.endswith("activation_scale"):
            others[name] = torch.ones(each.shape, dtype=each.dtype, device="cpu")
        elif name in plain and each.element_size() == 1:
            weights[name] = placeholders.zeros(each.shape, each.dtype)
    # The scales are split among the experts, and named, as their weights are.
    for name, each in checkpoints.as_stored(model, scales).items():
        others[name + _FP8_SCALES] = each
    return checkpoints.as_stored(model, weights) | others


def _mxfp4(plain: StateDict, model: Any, quantizer: Any, load: PretrainedLoad) -> StateDict:
    """Each expert's matrix, transposed, with two weights in a byte."""
    from transformers.quantizers.quantizers_utils import should_convert_module

    tensors = {}
    for name, each in plain.items():
        layer, _, leaf = name.rpartition(".")
        is_matrix = layer.endswith(".experts") and leaf in ("gate_up_proj", "down_proj")
        if is_matrix and should_convert_module(layer, quantizer.modules_to_not_convert):
            experts, inputs, outputs = each.shape
            blocks = (experts, outputs, inputs // _MXFP4_BLOCK)
            tensors[f"{name}_blocks"] = placeholders.zeros(
                (*blocks, _MXFP4_BLOCK // 2), torch.uint8
            )
            tensors[f"{name}_scales"] = placeholders.zeros(blocks, torch.uint8)
        else:
            tensors[name] = each
    return tensors


def _bitsandbytes(plain: StateDict, model: Any, quantizer: Any, load: PretrainedLoad) -> StateDict:
    import bitsandbytes

    tensors = dict(plain)
    for path, layer in model.named_modules():
        if isinstance(layer, bitsandbytes.nn.Linear4bit):
            stored = _four_bits(layer, load.stored_dtype or model.dtype)
        elif isinstance(layer, bitsandbytes.nn.Linear8bitLt):
            stored = {
                "weight": placeholders.zeros((layer.out_features, layer.in_features), torch.int8),
                "SCB": placeholders.zeros((layer.out_features,), torch.float32),
                "weight_format": torch.zeros((), dtype=torch.uint8, device="cpu"),
            }
        else:
            continue
        tensors.update({f"{path}.{name}": each for name, each in stored.items()})
    return tensors


def _four_bits(layer: Any, dtype: torch.dtype) -> StateDict:
    """Two weights in a byte, and a scale for each block. Double quantization packs those too."""
    from bitsandbytes import functional

    weight, shape = layer.weight, torch.Size((layer.out_features, layer.in_features))
    blocks = math.ceil(shape.numel() / _BNB_BLOCK)
    scales = placeholders.zeros((blocks,), torch.float32)
    nested: dict[str, Any] = {}
    if weight.compress_statistics:
        scales = placeholders.zeros((blocks,), torch.uint8)
        nested["offset"] = torch.zeros((), dtype=torch.float32, device="cpu")
        nested["state2"] = functional.QuantState(
            placeholders.zeros((math.ceil(blocks / _BNB_NESTED_BLOCK),), torch.float32),
            code=_nested_code(),
            blocksize=_BNB_NESTED_BLOCK,
            dtype=torch.float32,
        )
    code = functional.get_4bit_type(weight.quant_type, device="cpu").float()
    state = functional.QuantState(
        scales, shape, code, _BNB_BLOCK, weight.quant_type, dtype, **nested
    )
    words = (shape.numel() + 1) // (2 * weight.quant_storage.itemsize)
    stored = {f"weight.{name}": each for name, each in state.as_dict(packed=True).items()}
    return stored | {"weight": placeholders.zeros((words, 1), weight.quant_storage)}


@functools.cache
def _nested_code() -> Tensor:
    from bitsandbytes import functional

    return functional.create_dynamic_map()


def _as_the_layers_have_it(
    plain: StateDict, model: Any, quantizer: Any, load: PretrainedLoad
) -> StateDict:
    """For a format whose layers are made with the checkpoint's tensors, and repack them later."""
    tied = getattr(model, "all_tied_weights_keys", {})
    tensors = {}
    for name, each in model.state_dict().items():
        if name in tied:
            continue
        if name in plain and plain[name].shape == each.shape and each.element_size() > 1:
            tensors[name] = plain[name]
        elif name.endswith(".weight_shape"):
            tensors[name] = torch.tensor(plain[name.removesuffix("_shape")].shape, dtype=each.dtype)
        elif name.endswith(".g_idx"):  # each input's group, by which the scales are indexed
            groups = model.get_submodule(name.removesuffix(".g_idx")).scales.shape[0]
            inputs = torch.arange(len(each), dtype=each.dtype, device="cpu")
            tensors[name] = inputs // math.ceil(len(each) / groups)
        else:
            tensors[name] = placeholders.zeros(each.shape, each.dtype)
    return tensors


_FORMATS = {
    "mxfp4": _mxfp4,
    "bitsandbytes": _bitsandbytes,
    "gptq": _as_the_layers_have_it,
    "awq": _as_the_layers_have_it,
    "compressed-tensors": _as_the_layers_have_it,
}


def explain_missing_kernels() -> None:
    """The formats' kernels are fetched or compiled on first use, and fail without a remedy."""
    for name in ("gptq:GptqHfQuantizer", "awq:AwqQuantizer"):
        step = f"transformers.quantizers.quantizer_{name}._process_model_after_weight_loading"
        replace_on_import({step: _with_gptqmodel})
    integrations = "transformers.integrations"
    replace_on_import(
        {
            f"{integrations}.mxfp4:replace_with_mxfp4_linear": functools.partial(
                _with_hub_kernels, "MXFP4", "Mxfp4Config"
            ),
            f"{integrations}.finegrained_fp8:load_finegrained_fp8_kernel": functools.partial(
                _with_hub_kernels, "FP8", "FineGrainedFP8Config"
            ),
        }
    )


def _with_gptqmodel(original: Function, quantizer: Any, /, *args: Any, **options: Any) -> Any:
    try:
        return original(quantizer, *args, **options)
    except (ImportError, OSError) as error:
        reason = str(error).partition("\n")[0]
        backend = "triton" if _method(quantizer) == "gptq" else "gemm_triton"
        raise InspectorError(
            f"gptqmodel could not build its kernel for {_method(quantizer).upper()} weights "
            f"({reason}). That needs nvcc and a network. For its Triton kernel, which needs "
            f'neither, add "backend": "{backend}" to the quantization_config.'
        ) from error


def _with_hub_kernels(
    method: str, config: str, original: Function, /, *args: Any, **options: Any
) -> Any:
    try:
        return original(*args, **options)
    except Exception as error:  # the Hub's client and `kernels` each have their own
        reason = str(error).partition("\n")[0]
        raise InspectorError(
            f"{method} weights need kernels from the Hugging Face Hub, which could not be loaded "
            f"({reason}). Install `kernels` and run with a network, without HF_HUB_OFFLINE or "
            f"USE_HUB_KERNELS=0. Or pass quantization_config={config}(dequantize=True) to "
            "from_pretrained, to measure the model with 16 bits for each weight."
        ) from error

"""What to do when a script dies for lack of a package that needs a GPU. This needs no torch."""

from __future__ import annotations

import re
import sys
import traceback
from typing import NamedTuple

from inspector.emulation.packages.flash_attn.finder import AS_INSTALLED, is_stand_in
from inspector.results.errors import causes_of


class _Package(NamedTuple):
    names: str  # a pattern for its modules, and for what other libraries' errors call it
    remedy: str


_SAME_MEMORY = 'attn_implementation="flash_attention_2", or flash_attn.flash_attn_func'
_INSTALL = "It installs without a GPU: pip install"
_PACKAGES = {
    "FlashAttention 3": _Package(
        r"flash_attn_interface|flash.?attn.?3\w*|FlashAttention.?3",
        f"Use {_SAME_MEMORY}, which Inspector stands in for. It keeps the same tensors.",
    ),
    "FlashAttention 4": _Package(
        r"flash_attn\.cute|flash.?attn.?4|FlashAttention.?4",
        f"Use {_SAME_MEMORY}, which Inspector stands in for. It keeps the same tensors.",
    ),
    "a part of flash_attn": _Package(
        r"flash_attn\.(?:layers|losses|models|modules|ops|utils)|name '\w+' from 'flash_attn[\w.]*"
        r"|dropout_layer_norm|fused_dense_lib|rotary_emb|xentropy_cuda_lib",
        "Inspector stands in for its attention, but not for this part. Switch to the script's "
        "plain layers, which can take more memory. Or install the package's Python and Triton "
        "code alone: FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE pip install "
        "--no-build-isolation flash-attn",
    ),
    "flash_attn": _Package(
        r"flash[_-]attn(?:_2_cuda)?|Flash.?Attention.?2?",
        f"Set {AS_INSTALLED}=1, and code that looks for it will find Inspector's stand-in. Or use "
        'attn_implementation="sdpa", which keeps about as much.',
    ),
    "xformers": _Package(
        r"xformers",
        "Switch it off, and use torch's scaled_dot_product_attention, which has the same kernels.",
    ),
    "apex": _Package(
        r"apex|amp_C|apex_C|fused_layer_norm_cuda|fused_weight_gradient_mlp_cuda",
        "Use torch's own: AdamW(fused=True) for FusedAdam, nn.LayerNorm and nn.RMSNorm for the "
        "fused norms, and torch.autocast for apex.amp.",
    ),
    "transformer_engine": _Package(
        r"transformer[_-]engine\w*|TransformerEngine",
        "Switch FP8 off, and use the script's plain layers, as with Megatron's --transformer-impl "
        "local. The figures are then those of bfloat16.",
    ),
    "mamba_ssm": _Package(
        r"mamba[_-]ssm|selective_scan_cuda",
        "Use transformers' own Mamba models, which run without it. Their plain scan keeps much "
        "more for backward, so the real job needs less.",
    ),
    "causal_conv1d": _Package(
        r"causal[_-]conv1d\w*",
        "Use the model's plain path, as with use_mamba_kernels=False. It keeps more for backward, "
        "so the real job needs less.",
    ),
    "vllm": _Package(
        r"vllm",
        "Switch it off, as with use_vllm=False in TRL, to measure the training. On the same GPU, "
        "vLLM takes gpu_memory_utilization times the GPU's memory on top.",
    ),
    "sglang": _Package(
        r"sglang|sgl_kernel",
        "Generate with transformers, to measure the training. On the same GPU, SGLang takes "
        "mem_fraction_static times the GPU's memory on top.",
    ),
    "grouped_gemm": _Package(
        r"grouped[_-]gemm\w*|megablocks\w*|deep_gemm|deep_ep",
        'Use the script\'s plain experts, or experts_implementation="grouped_mm" in transformers.',
    ),
    "sageattention": _Package(
        r"sageattention|flashinfer|natten",
        "Switch it off, and use torch's scaled_dot_product_attention or flex_attention.",
    ),
    "a quantizer's kernels": _Package(
        r"awq_ext|awq_inference_engine|exllama\w*_(?:kernels|ext)|autogptq_cuda\w*|marlin_cuda",
        "Choose the library's Triton or torch backend, or load the model in 4 bits with "
        "bitsandbytes, whose weights are about as large.",
    ),
    "deepspeed": _Package(r"deepspeed", f"{_INSTALL} deepspeed"),
    "bitsandbytes": _Package(r"bitsandbytes", f"{_INSTALL} bitsandbytes"),
    "liger_kernel": _Package(r"liger[_-]kernel", f"{_INSTALL} liger-kernel"),
    "fla": _Package(r"fla|flash-linear-attention", f"{_INSTALL} flash-linear-attention"),
}
# By custom, a compiled extension's name ends so.
_EXTENSION = re.compile(r"\w+_cuda|[\w.]+\._C")
_IS_LACKING = re.compile(r"install|not available|unavailable", re.IGNORECASE)
_CUDA_LIBRARY = re.compile(r"\blib(?:cu|nv|nccl)[\w-]*\.so")
# Megatron imports without both, and fails later, in whichever layer first misses one.
_EITHER = r"\b(?:TE|(?i:transformer.?engine|apex))\b"
_MEGATRONS_LACK = re.compile(
    r"name '(?:TE[A-Z]|te_)\w+' is not defined|only supported by TE|supported by torch LayerNorm"
    rf"|scaled_\w*softmax_cuda|(?:install|needs|require).*{_EITHER}|{_EITHER}.*(?:install|require)"
)
_MEGATRONS_NOTE = (
    "The script needs Transformer Engine or Apex, which are missing here, and nothing stands in "
    "for them. Megatron runs on its own layers with --transformer-impl local "
    "--no-persist-layer-norm --no-gradient-accumulation-fusion --no-masked-softmax-fusion "
    "--no-rope-fusion, and without FP8, sequence parallelism or context parallelism. Those layers "
    "keep attention's scores, so the real job can need much less. In 0.16, experts also need "
    "megatron.core.transformer.moe.moe_utils.te_general_gemm = None."
)
_ANY_REMEDY = (
    "Install a build for this release of torch, or switch the script to its plain torch code, "
    "whose memory can differ."
)


def missing_package_note(error: BaseException) -> str | None:
    """What to do, if the error or one of its causes is the lack of a package that needs CUDA."""
    for cause in causes_of(error):
        if _is_megatrons_lack(cause):
            return _MEGATRONS_NOTE
        if found := _identify(cause):
            name, remedy = found
            return f"The script needs {name}, which is missing here or does not load. {remedy}"
        if isinstance(cause, ModuleNotFoundError) and cause.name:  # another package is missing
            break
    return None


def _is_megatrons_lack(error: BaseException) -> bool:
    has_both = "transformer_engine" in sys.modules and "apex" in sys.modules
    is_megatrons = _raiser(error).startswith("megatron.")
    return is_megatrons and not has_both and bool(_MEGATRONS_LACK.search(str(error)))


def _raiser(error: BaseException) -> str:
    """The name of the module that raised the error."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return str(frames[-1].f_globals.get("__name__")) if frames else ""


def _identify(error: BaseException) -> tuple[str, str] | None:
    """An import names its module. A library that has looked for one says so only in words."""
    words = re.sub(r"\S*/(?=\S)", "", str(error))  # a folder's name says nothing
    module = error.name if isinstance(error, ImportError) else None
    if not (isinstance(error, ImportError) or _IS_LACKING.search(words)):
        return None
    if module and isinstance(error, ModuleNotFoundError):
        clues = [module]
    elif words.startswith("cannot import name"):
        # The module has loaded, and only the stand-in lacks names that its package has.
        clues = [words] if is_stand_in(sys.modules.get(module or "")) else []
    elif isinstance(error, ImportError):  # it may be installed, and have failed while it loaded
        clues = [words, _raiser(error)]
    else:
        clues = [words]
    for clue in clues:
        for name, package in _PACKAGES.items():
            if clue != module and name in sys.modules and not is_stand_in(sys.modules[name]):
                continue  # it has loaded, so the words are about something else
            if re.search(rf"(?<![\w.])(?:{package.names})\b", clue, re.IGNORECASE):
                return name, package.remedy
    if _EXTENSION.fullmatch(module or ""):
        return f"the compiled extension {module}", _ANY_REMEDY
    if library := _CUDA_LIBRARY.search(words):
        return f"NVIDIA's {library[0]}", _ANY_REMEDY
    return None

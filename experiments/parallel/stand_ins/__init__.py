"""Plain torch in place of Transformer Engine 2.11 and Apex, which only load on a real GPU.

Each stand-in makes and keeps the tensors that the source of its original does, and moves about as
many bytes. Its values are not the original's. None was fitted to a real run.
"""

from __future__ import annotations

import sys
import types
from typing import Any

from experiments.parallel.stand_ins import attention, kernels, linear


def install() -> None:
    """Register what Megatron imports. It then runs unchanged."""
    torch_part = "transformer_engine.pytorch"
    unused = type("Unused", (), {})  # what Megatron only derives from, or tests for
    _module("transformer_engine", __version__="2.11.0")
    _module("transformer_engine.common")
    _module("transformer_engine.common.recipe", DelayedScaling=unused)
    _module(
        torch_part,
        Linear=linear.Linear,
        LayerNormLinear=linear.LayerNormLinear,
        GroupedLinear=linear.GroupedLinear,
        LayerNorm=linear.LayerNorm,
        RMSNorm=linear.RMSNorm,
        DotProductAttention=attention.DotProductAttention,
    )
    _module(f"{torch_part}.ops", Sequential=unused, FusibleOperation=unused)
    _module(f"{torch_part}.tensor", QuantizedTensor=unused)
    _module(
        f"{torch_part}.distributed", CudaRNGStatesTracker=unused, activation_recompute_forward=None
    )
    _module(
        f"{torch_part}.fp8",
        FP8GlobalStateManager=types.SimpleNamespace(is_fp8_enabled=lambda: False),
        fp8_autocast=None,
    )
    _module(f"{torch_part}.module")
    _module(f"{torch_part}.module.base", get_dummy_wgrad=linear.get_dummy_wgrad)
    _module(f"{torch_part}.attention")
    _module(f"{torch_part}.attention.rope", apply_rotary_pos_emb=kernels.apply_rotary_pos_emb)
    _module(f"{torch_part}.cross_entropy", parallel_cross_entropy=kernels.parallel_cross_entropy)
    _module(
        f"{torch_part}.permutation",
        moe_permute=kernels.moe_permute,
        moe_permute_with_probs=kernels.moe_permute_with_probs,
        moe_sort_chunks_by_index=kernels.moe_sort_chunks_by_index,
        moe_sort_chunks_by_index_with_probs=kernels.moe_sort_chunks_by_index_with_probs,
        moe_unpermute=kernels.moe_unpermute,
    )
    fused_routing = "compute_score_for_moe_aux_loss moe_aux_loss topk_with_score_function".split()
    _module(f"{torch_part}.router", **{f"fused_{name}": None for name in fused_routing})
    _module(
        f"{torch_part}.optimizers",
        FusedAdam=kernels.FusedAdam,
        FusedSGD=unused,
        multi_tensor_applier=kernels.multi_tensor_applier,
        multi_tensor_l2norm=kernels.multi_tensor_l2norm,
        multi_tensor_scale=kernels.multi_tensor_scale,
    )
    _module("apex")
    _module("apex.normalization")
    _module("apex.normalization.fused_layer_norm", FusedLayerNormAffineFunction=kernels.ApexNorm)
    _module("fused_weight_gradient_mlp_cuda", wgrad_gemm_accum_fp32=linear.accumulate_wgrad)
    for kind in ("masked", "upper_triang_masked"):
        _module(
            f"scaled_{kind}_softmax_cuda",
            forward=kernels.softmax,
            backward=kernels.softmax_backward,
            get_batch_per_block=lambda *sizes: 4,  # for keys of over 128 tokens
        )


def _module(name: str, **contents: Any) -> None:
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(contents, __path__=[])
    parent, _, own = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], own, module)

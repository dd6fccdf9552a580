"""Which of torch's kernels can be given any values without harm.

A kernel that is not named here is taken to use its operands as addresses, unchecked. One that
does check them is no safer: on CUDA, a failed check ends all use of the GPU in that process.
"""

from __future__ import annotations

import functools
import re
from typing import Any, Literal

import torch

from inspector.torch_compat.dispatcher import operator_name

# "index" is also a size, a probability, or anything else that must lie in a range. "number" is
# handed to Python, or decides a shape.
Use = Literal["shape", "data", "index", "number", "unknown"]


def _any_of(patterns: str) -> re.Pattern[str]:
    """A pattern for these whole names, with the prefixes and suffixes of their variants."""
    names = "|".join(patterns.split())
    return re.compile(rf"_*(native_|cudnn_|mkldnn_)?({names})(_forward|_backward)?(_data)?_*")


_SHAPE_ONLY = _any_of(r"\w+_like new_\w+ zero is_same_size assert_tensor_metadata")
_TO_NUMBERS = _any_of(r"local_scalar_dense equal allclose nonzero unique\w*")
# Pointwise, but an operand is the number of turns of a loop.
_LOOPING = _any_of(r"special_\w+_polynomial_\w+")
_ANY_TYPE = _any_of(
    r"to_copy copy fill unsafe_view unsafe_split\w* cat stack repeat flip roll rot90 tri[lu] "
    r"sum nansum mean prod a?min a?max aminmax argmin argmax all any is_a\w\w_true count_nonzero "
    r"cumsum cumprod cummin cummax sort topk floor_divide masked_fill masked_scale constant_pad_nd "
    r"(select|slice|diagonal|as_strided|unfold)(_scatter)? diag_embed block_diag trace"
)
# Their integers and masks are indices.
_FLOATS_ONLY = _any_of(
    r"b?mm b?addbmm addm[mv]\w* addr mv v?dot trilinear linear linalg_cross "
    r"(\w+_)?conv(olution|\dd|_transpose\dd|_dilated\dd|_depthwise\dd|_tbc)(_transpose)? "
    r"im2col col2im pixel_(un)?shuffle channel_shuffle affine_grid_generator grid_sampler(_\dd)? "
    r"(batch|layer|group|fused_rms|weight)_norm(_legit\w*|_no_update|_with_update|_interface)? "
    r"norm linalg_vector_norm renorm [cp]?dist euclidean_dist (std|var)(_mean)? "
    r"log(cum)?sumexp (log_|safe_|masked_)?softmax scaled_dot_product_\w+ "
    r"(adaptive_|fractional_)?(avg|max)_(un)?pool\dd(_with_indices)? upsample_\w+ "
    r"(reflection|replication)_pad\dd fft_[cr]2[cr] complex polar "
    r"elu glu mish hard(shrink|sigmoid|swish|tanh) leaky_relu log_sigmoid prelu_kernel "
    r"rrelu_with_noise soft(plus|shrink) (fused_)?dropout rnn(_layer)? thnn_fused_\w+ "
    r"(huber|mse|smooth_l1|soft_margin|multi_margin|multilabel_margin|nll|ctc)_loss(2d)? "
    r"binary_cross_entropy(_with_logits)? bernoulli uniform normal exponential "
    r"embedding(_dense|_bag\w*)? gather take put scatter(_add|_reduce)? masked_(scatter|select) "
    r"(unsafe_)?index(_add|_copy|_fill|_put|_put_impl|_reduce|_select)? "
    r"(nan)?median kthvalue mode bucketize searchsorted pack_padded_sequence "
    r"fake_quantize_\w+ linalg_solve_triangular triangular_solve cholesky_solve"
)
# The floats of those kernels that are not just data, by the start of the kernel's name.
_FLOAT_INDICES = {
    "grid_sampler": ("grid",),
    "fractional_max_pool": ("random_samples",),
    "bernoulli": ("self", "p"),
    "normal": ("std",),
    "binary_cross_entropy.": ("self", "target"),
    "fake_quantize": ("scale", "zero_point"),
}


@functools.cache
def use_of(op: Any, parameter: str, is_float: bool) -> Use:
    """What the kernel does with the values of one of its tensors."""
    namespace, name, *_ = str(operator_name(op)).split(".")
    if namespace != "aten" or _LOOPING.fullmatch(name):
        return "unknown"
    if _SHAPE_ONLY.fullmatch(name):
        return "shape"
    if _TO_NUMBERS.fullmatch(name):
        return "number"
    if op.is_view or {torch.Tag.pointwise, torch.Tag.inplace_view} & {*op.tags}:
        return "data"
    if _ANY_TYPE.fullmatch(name):
        return "data"
    if not _FLOATS_ONLY.fullmatch(name):
        return "unknown"
    bare = f"{name.removeprefix('cudnn').lstrip('_')}."
    is_index = any(bare.startswith(k) and parameter in v for k, v in _FLOAT_INDICES.items())
    return "data" if is_float and not is_index else "index"

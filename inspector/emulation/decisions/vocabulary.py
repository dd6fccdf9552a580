"""What the calls of Python, NumPy and torch do with a value, by their names."""

from __future__ import annotations

import ast
import re

from inspector.emulation.decisions.syntax import name_of


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LOG_WORDS = _names(
    "print pprint echo log logger logging info debug warn warning error critical exception write "
    "writerow writerows save savez savefig dump dumps format str repr decode plot imshow hist "
    "scalar scalars histogram postfix description report"
)
_LIBRARIES = _names("torch F functional np numpy math")

# A run is taken to have no NaN and no infinity, and the others do not look at values.
CHECKS = _names("isnan isinf isfinite isinstance is_tensor hasattr type callable keys")
METADATA = _names("dtype device ndim dim requires_grad is_cuda")
LENGTHS = _names("len shape size numel nelement")
# They bring a tensor's values to the host, or keep them as values.
READS = _names(
    "item tolist cpu to numpy int float bool complex round tensor as_tensor array asarray "
    "fill_ masked_fill masked_fill_ clamp clamp_ clip add add_ full full_like index_fill"
)
# They do no work on the GPU that is worth a notice.
PLAIN = READS | CHECKS | LENGTHS | _names(
    "abs min max sum mean any all sorted list tuple dict set zip enumerate range get items values "
    "append extend update pop clear join exp sqrt floor ceil time perf_counter now open close "
    "flush detach exit makedirs mkdir remove exists strip state_dict"
)  # fmt: skip
STORING = _names("append appendleft extend add insert update setdefault put")
SELECTING = _names(
    "nonzero flatnonzero argwhere unique unique_consecutive masked_select compress filter nms set"
)
UPLOADS = _names("cuda to")

# By name, the positions of the arguments that are sizes. A method's receiver is the first.
_ALL, _AFTER_FIRST, _SECOND = slice(None), slice(1, None), slice(1, 2)
_SIZES = {
    **dict.fromkeys(_names("range arange zeros ones empty rand randn randperm eye"), _ALL),
    **dict.fromkeys(
        _names(
            "view reshape expand repeat tile resize resize_ split tensor_split chunk unfold "
            "new_zeros new_ones new_empty interpolate repeat_interleave unflatten islice"
        ),
        _AFTER_FIRST,
    ),
    **dict.fromkeys(
        _names("topk pad one_hot multinomial new_full pack_padded_sequence sample"), _SECOND
    ),
    "full": slice(0, 1),
    "linspace": slice(2, 3),
    "narrow": slice(3, 4),
    "randint": slice(2, 3),
}
_SIZE_KEYWORD = re.compile(r"(^|_)(k|size|shape|length|len|steps|repeats|num|tokens)(_|$)")


def is_log(call: ast.Call) -> bool:
    words = set(name_of(call.func).lower().split("_"))
    if is_of_library(call):
        words.discard("log")  # the logarithm
    return not _LOG_WORDS.isdisjoint(words)


def is_assertion(call: ast.Call) -> bool:
    """As `torch.testing.assert_close` and unittest's `assertLess` are."""
    return name_of(call.func).lstrip("_").startswith("assert")


def is_of_library(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Attribute) and name_of(call.func.value) in _LIBRARIES


def takes_sizes(call: ast.Call) -> bool:
    return name_of(call.func) in _SIZES


def is_size(call: ast.Call, argument: ast.AST) -> bool:
    name = name_of(call.func)
    if isinstance(argument, ast.keyword):
        is_plain = name in PLAIN | STORING  # as in `dict(num_correct=n)`
        return not is_plain and bool(_SIZE_KEYWORD.search(argument.arg or ""))
    is_method = isinstance(call.func, ast.Attribute) and not is_of_library(call)
    arguments = [call.func, *call.args] if is_method else call.args
    return name in _SIZES and argument in arguments[_SIZES[name]]

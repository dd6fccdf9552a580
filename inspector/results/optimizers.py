"""The optimizers that users can name: their forms, their code and their memory, without torch."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from inspector.results.errors import InspectorError, suggestion

NONE = "none"
# After a class's name: its keywords.
_FORMS: dict[str, dict[str, Any]] = {
    "": {},
    "foreach": {"foreach": True},
    "fused": {"fused": True},
    "momentum": {"momentum": 0.9},
}
# These forms are classes of bitsandbytes instead, with such a name.
_BITSANDBYTES = {"8bit": "{}8bit", "paged": "Paged{}32bit", "paged-8bit": "Paged{}8bit"}
# As transformers' Trainer does, because embeddings train badly with 8 bits.
_FLOAT32_EMBEDDINGS = """
manager = bitsandbytes.optim.GlobalOptimManager.get_instance()
for module in model.modules():
    if isinstance(module, torch.nn.Embedding):
        manager.register_module_override(module, 'weight', {'optim_bits': 32})"""
_COUNTER_BYTES = 4
_SCALAR_BYTES = 16  # a Python number in an update becomes a tensor, which is then converted
_REDUCTION_BYTES = 320 * 2**20  # enough for a buffer that keeps the largest GPU busy
_MIN_8BIT_ELEMENTS, _8BIT_BLOCK, _8BIT_TABLE_BYTES = 4096, 256, 1024
_MIN_PAGED_ELEMENTS = 100_000


class Weight(NamedTuple):
    nbytes: int
    shape: tuple[int, ...]
    is_embedding: bool = False

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class OptimizerMemory(NamedTuple):
    """What an optimizer keeps, and what its update takes for a moment. The parts of each add up."""

    state_copies: int = 0  # of all trained weights
    state_bytes: int = 0
    scratch_copies: int = 0
    scratch_bytes: int = 0
    sparse_copies: int = 0  # scratch space, in copies of the gradients


def _no_tensors(*weights: Weight) -> list[int]:
    return []


class _Update(NamedTuple):
    """The scratch space of one implementation. Its functions give the sizes of tensors."""

    copies: int = 0  # of all weights at once, as foreach kernels make them
    # Or one weight at a time, while some of the temporaries of the one before are still alive.
    in_turn: Callable[[Weight, Weight], list[int]] = _no_tensors
    left_over: Callable[[Weight], list[int]] = _no_tensors  # these can stay to the loop's end
    sparse_copies: int = 0


class _Row(NamedTuple):
    """An optimizer with its default options."""

    copies: int  # of each weight, as state
    counters: tuple[
        int, int
    ]  # for each weight: on the CPU, and on CUDA, where most stay on the host
    cpu: _Update
    cuda: _Update
    other_state: Callable[[Weight], list[int]] = _no_tensors
    shared_bytes: int = 0
    paged_state: Callable[[Weight], list[int]] = _no_tensors  # on CUDA, outside torch's allocator
    trainer_name: str | None = None  # the `optim` of TrainingArguments that makes the same one


def _loop(own: int, last: int = 0) -> _Update:
    """A loop with so many copies of the weight that it updates, and of the one before."""
    return _Update(
        in_turn=lambda weight, before: [own * weight.nbytes, last * before.nbytes, _SCALAR_BYTES]
    )


def _factors(weight: Weight) -> list[int]:
    """Adafactor's state: the means along the last two dimensions, or a copy of a vector."""
    if len(weight.shape) < 2:
        return [weight.nbytes]
    return [weight.nbytes // max(size, 1) for size in weight.shape[-2:]]


def _adafactor_on_cpu(weight: Weight, last: Weight) -> list[int]:
    """Two updates, and the mean of the rows' means, for which halves are copied to float32."""
    rows = math.prod(weight.shape[:-1]) if weight.nbytes < 4 * weight.numel else 0
    means = math.prod(weight.shape[:-2])
    return [weight.nbytes, last.nbytes, 4 * rows, 6 * means, _SCALAR_BYTES]


def _adafactor_on_cuda(weight: Weight, last: Weight) -> list[int]:
    """Before the update is made, CUDA's norm over a thousand rows or more takes a large buffer."""
    is_tall = len(weight.shape) > 1 and weight.shape[-2] >= 1000
    buffer = min(9 * weight.numel, _REDUCTION_BYTES + weight.numel // 2) if is_tall else 0
    means = math.prod(weight.shape[:-2])
    return [max(weight.nbytes, buffer), last.nbytes, 4 * means, _SCALAR_BYTES, _SCALAR_BYTES]


def _bitsandbytes(
    moments: tuple[int, ...], cpu_bytes: tuple[int, int], trainer_names: tuple[str, ...] = ()
) -> dict[str, _Row]:
    """The forms of a class whose tensors of state have so many values for each of a weight's.

    The CPU's kernels work on copies in float32, and take `cpu_bytes` for each value of a weight:
    with 8 bits of state, and with 32. CUDA's copy only a weight that is channels-last.
    """
    cuda = _Update(in_turn=lambda w, _: [w.nbytes] if len(w.shape) > 2 else [])

    def row(form: str, trainer_name: str | None) -> _Row:
        def is_in_bytes(weight: Weight) -> bool:
            return "8bit" in form and weight.numel >= _MIN_8BIT_ELEMENTS and not weight.is_embedding

        def values(weight: Weight, are_paged: bool) -> list[int]:
            if are_paged != ("paged" in form and weight.numel >= _MIN_PAGED_ELEMENTS):
                return []
            return [count * weight.numel * (1 if is_in_bytes(weight) else 4) for count in moments]

        def unpaged(weight: Weight) -> list[int]:
            blocks = math.ceil(weight.numel / _8BIT_BLOCK)
            scales = [4 * count * blocks for count in moments if is_in_bytes(weight)]
            return values(weight, are_paged=False) + scales

        scratch = cpu_bytes[0 if "8bit" in form else 1]
        cpu = _Update(in_turn=lambda w, _: [scratch * w.numel, _SCALAR_BYTES])
        tables = 2 * _8BIT_TABLE_BYTES if "8bit" in form else 0
        paged = functools.partial(values, are_paged=True)
        return _Row(0, (0, 0), cpu, cuda, unpaged, tables, paged, trainer_name)

    names = trainer_names or (None, None, None)
    return {form: row(form, name) for form, name in zip(_BITSANDBYTES, names, strict=True)}


def _adam(plain: str | None = None, fused: str | None = None) -> dict[str, _Row]:
    """The forms in torch.optim, given their names in Trainer."""
    return {
        "": _Row(2, (1, 0), _loop(2, 1), _Update(1), trainer_name=plain),
        "foreach": _Row(2, (1, 0), _FOREACH, _Update(1), trainer_name=plain),
        "fused": _Row(2, (1, 1), _FUSED, _Update(), trainer_name=fused),
    }


_FOREACH = _Update(1, lambda weight, _: [_SCALAR_BYTES])
_FUSED = _loop(0)
_ADADELTA = _Update(
    in_turn=lambda w, last: [w.nbytes, last.nbytes, max(w.nbytes, last.nbytes), _SCALAR_BYTES]
)
_ADAFACTOR_CPU = _Update(in_turn=_adafactor_on_cpu, left_over=_factors)
_ADAFACTOR_CUDA = _Update(in_turn=_adafactor_on_cuda, left_over=_factors)
# A copy, and the matmuls of its orthogonalization in bfloat16.
_MUON = _Update(in_turn=lambda w, _: [w.nbytes, *5 * [2 * w.numel], _SCALAR_BYTES])
_RPROP = _Update(1, lambda w, _: [w.nbytes, w.numel, _SCALAR_BYTES])  # signs, and a mask
_SPARSE = _Update(sparse_copies=12)  # no temporary is larger than a gradient
# By class, and by form. tests/results/test_optimizers.py runs each against its row.
_TABLE: dict[str, dict[str, _Row]] = {
    "Adadelta": {"": _Row(2, (1, 0), _ADADELTA, _Update(2))},
    "Adafactor": {"": _Row(0, (1, 0), _ADAFACTOR_CPU, _ADAFACTOR_CUDA, _factors)},
    "Adagrad": {"": _Row(1, (1, 0), _loop(1, 1), _Update(2), trainer_name="adagrad")},
    "Adam": _adam() | _bitsandbytes((1, 1), (24, 16)),
    "Adamax": {"": _Row(2, (1, 0), _loop(1), _Update(1))},
    "AdamW": _adam("adamw_torch", "adamw_torch_fused")
    | _bitsandbytes((1, 1), (24, 16), ("adamw_bnb_8bit", "paged_adamw_32bit", "paged_adamw_8bit")),
    "AdEMAMix": _bitsandbytes(
        (2, 1), (42, 20), ("ademamix_8bit", "paged_ademamix_32bit", "paged_ademamix_8bit")
    ),
    "ASGD": {"": _Row(1, (3, 3), _Update(in_turn=lambda *_: 2 * [_SCALAR_BYTES]), _FOREACH)},
    "Lion": _bitsandbytes((1,), (24, 16), ("lion_8bit", "paged_lion_32bit", "paged_lion_8bit")),
    "Muon": {"": _Row(1, (0, 0), _MUON, _MUON)},
    "NAdam": {"": _Row(2, (2, 0), _loop(2, 1), _Update(1))},
    "RAdam": {"": _Row(2, (1, 0), _loop(5), _Update(1))},
    "RMSprop": {"": _Row(1, (1, 0), _loop(1, 1), _Update(1), trainer_name="rmsprop")},
    "Rprop": {"": _Row(2, (1, 0), _loop(3), _RPROP)},
    "SGD": {
        "": _Row(0, (0, 0), _Update(), _Update(), trainer_name="sgd"),
        "momentum": _Row(1, (0, 0), _Update(), _Update()),
    },
    "SparseAdam": {"": _Row(2, (0, 0), _SPARSE, _SPARSE)},
}


class OptimizerChoice(NamedTuple):
    cls: str | None  # its name in torch.optim or bitsandbytes, or None for no optimizer
    form: str
    keywords: dict[str, Any]  # the user's own

    @property
    def family(self) -> str:
        return self.cls.lower() if self.cls else NONE

    @property
    def name(self) -> str:
        return f"{self.family}-{self.form}" if self.form else self.family

    @property
    def options(self) -> dict[str, Any]:
        """All the keywords for its class."""
        return _FORMS.get(self.form, {}) | self.keywords

    @property
    def bitsandbytes_class(self) -> str | None:
        return _BITSANDBYTES[self.form].format(self.cls) if self.form in _BITSANDBYTES else None

    @property
    def is_8bit(self) -> bool:
        return self.form.endswith("8bit")

    @property
    def trainer_name(self) -> str | None:
        """The `optim` of transformers' TrainingArguments that makes it, if there is one."""
        return _TABLE[self.cls][self.form].trainer_name if self.cls else None

    def takes(self, form: str) -> bool:
        """Whether its class also comes in this other form. None needs less than a paged one."""
        is_final = self.cls is None or self.form.startswith("paged")
        return not is_final and form != self.form and form in _TABLE[str(self.cls)]

    @property
    def least_copies(self) -> int:
        """How many copies of the trained weights its state and their gradients take at least."""
        assert self.cls
        row = _TABLE[self.cls][self.form]
        return row.copies if row.cuda.sparse_copies else row.copies + 1

    def memory(
        self, weights: Sequence[Weight], on_cuda: bool, size_of: Callable[[int], int]
    ) -> OptimizerMemory:
        """Its memory with the default options. `size_of` gives what one request takes."""
        assert self.cls
        row = _TABLE[self.cls][self.form]
        update, counters = (row.cuda, row.counters[1]) if on_cuda else (row.cpu, row.counters[0])

        def total(sizes: list[int]) -> int:
            return sum(map(size_of, sizes))

        state = sum(total(row.other_state(each) + counters * [_COUNTER_BYTES]) for each in weights)
        state += 0 if on_cuda else sum(total(row.paged_state(each)) for each in weights)
        pairs = itertools.pairwise([Weight(0, (0,)), *weights])
        scratch = max((total(update.in_turn(each, last)) for last, each in pairs), default=0)
        scratch += sum(sorted(total(update.left_over(each)) for each in weights)[-2:])
        return OptimizerMemory(
            row.copies, state + row.shared_bytes, update.copies, scratch, update.sparse_copies
        )

    def code(self) -> str:
        """The lines that make it, given a variable `model` and the user's own `lr`."""
        assert self.cls
        options = "".join(f", {key}={value!r}" for key, value in self.options.items())
        library, cls = "torch", self.cls
        if self.bitsandbytes_class:
            library, cls = "bitsandbytes", self.bitsandbytes_class
        return (
            f"import {library}{', torch' if self.is_8bit else ''}\n"
            "trained = [weight for weight in model.parameters() if weight.requires_grad]\n"
            f"optimizer = {library}.optim.{cls}(trained, lr=lr{options})"
            f"{_FLOAT32_EMBEDDINGS if self.is_8bit else ''}"
        )


def all_optimizers() -> list[OptimizerChoice]:
    return [OptimizerChoice(cls, form, {}) for cls, forms in _TABLE.items() for form in forms]


def find_optimizer(name: str, keywords: dict[str, Any] | None = None) -> OptimizerChoice:
    """The optimizer of this name, also as transformers or bitsandbytes spells it."""
    typed = re.sub(r"torch|bnb|[\s_-]", "", name.lower())
    if typed == NONE:
        if keywords:
            raise InspectorError("--optimizer none takes no --optimizer-set. Drop one of them.")
        return OptimizerChoice(None, "", {})
    if typed == "lbfgs":
        raise InspectorError("L-BFGS calls the model itself. Use inspector.track in your own loop.")
    for each in all_optimizers():
        words = [each.family, *each.form.split("-"), *(["32bit"] if each.form == "paged" else [])]
        orders = itertools.permutations(words)
        if typed in (each.family + each.form, each.form + each.family, *map("".join, orders)):
            return each._replace(keywords=keywords or {})
    known = [each.name for each in all_optimizers()]
    raise InspectorError(
        f"Unknown optimizer {name!r}.{suggestion(name.lower(), known)} Use none or one of "
        f"{', '.join(known)}. For any other, use inspector.track in your own loop."
    )

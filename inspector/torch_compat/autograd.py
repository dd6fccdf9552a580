"""The autograd graph, its saved tensors, checkpointing, and the engine's threads."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from inspector.torch_compat.calls import apply_function

_C: Any = torch._C

GradFn = Any  # an autograd node; torch's stubs leave most of its surface untyped
Edge = tuple[GradFn, int]  # where a gradient goes: a node, and which of its inputs


def next_sequence_number() -> int:
    """The number that autograd will give its next node. It runs the highest first."""
    return _C._autograd._get_sequence_nr()


def sequence_number(grad_fn: GradFn) -> int:
    return grad_fn._sequence_nr()


def result_dtype(grad_fn: GradFn) -> torch.dtype:
    return grad_fn._input_metadata[0].dtype


def leaf_of(grad_fn: GradFn) -> Tensor | None:
    return grad_fn.variable if isinstance(grad_fn, _C._functions.AccumulateGrad) else None


def made_since(grad_fn: GradFn, first: int) -> bool:
    return sequence_number(grad_fn) >= first and leaf_of(grad_fn) is None


@functools.lru_cache(maxsize=1024)
def _saved_fields(node_type: Any) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def saved_by(grad_fn: GradFn) -> Iterator[Any]:
    """What a node saved: tensors, or whatever a pack hook made of them. Runs no unpack hook."""
    return (data for item in _saved_items(grad_fn) if (data := item.data) is not None)


def saved_setting(grad_fn: GradFn, name: str) -> Any:
    """A call's argument that is no tensor, such as its `dim`. None if the node has not saved it."""
    return getattr(grad_fn, f"_saved_{name}", None)


def unpack_hooks_of(grad_fn: GradFn) -> Iterator[Any]:
    """A node's unpack hooks. A checkpoint's inputs are in the closure of one."""
    return (hook for item in _saved_items(grad_fn) if (hook := item.unpack_hook) is not None)


def inside_saved(item: Any) -> list[Any]:
    """The data of a saved tensor that Python has, as newer checkpoints do. Otherwise nothing."""
    saved: Any = item
    return [saved.data] if type(item) is _C._autograd.SavedTensor else []


def _saved_items(grad_fn: GradFn) -> Iterator[Any]:
    grad_fn = getattr(grad_fn, "_wrapped_node", grad_fn)  # in-place on a view: CopySlices
    for field in _saved_fields(grad_fn.__class__):
        try:
            saved = getattr(grad_fn, field)
        except RuntimeError:  # a backward has freed it
            continue
        for item in saved if isinstance(saved, tuple) else (saved,):
            if item is not None:
                yield item


def wrap_boxed_backward(grad_fn: GradFn, before: Callable[[list[Any]], None]) -> None:
    """Show `before` the list in which newer torch lets compiled code free each gradient."""
    if original := getattr(type(grad_fn), "apply_boxed", None):
        node = weakref.ref(grad_fn)

        def apply_boxed(gradients: list[Any]) -> Any:
            before(gradients)
            return original(node(), gradients)

        grad_fn.apply_boxed = apply_boxed


def run_backward(root: Tensor, gradient: Tensor) -> None:
    """`root.backward(gradient)`, except that function modes stay on inside the engine."""
    torch.autograd.graph._engine_run_backward(
        (root,), (gradient,), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def drain_engine() -> None:
    """Discard the tasks that an aborted backward left in this thread's queue.

    They would keep their nodes alive until some later backward.
    """
    with torch.enable_grad():
        root: Any = torch.empty(0, device="cpu", requires_grad=True).clone()
    root.grad_fn._set_sequence_nr(0)  # so that every leftover task is taken before this one
    run_backward(root, torch.empty(0, device="cpu"))


def current_saved_tensors_hooks() -> tuple[Any, ...]:
    """The pack and the unpack hook in force, or nothing."""
    return tuple(_C._autograd._top_saved_tensors_default_hooks(True) or ())


def current_pack_hook() -> Callable[[Tensor], Any] | None:
    return next(iter(current_saved_tensors_hooks()), None)


def is_custom_function_node(grad_fn: GradFn) -> bool:
    return isinstance(grad_fn, torch.autograd.function.BackwardCFunction)


running_node = _C._current_autograd_node


def is_extension_node(grad_fn: GradFn) -> bool:
    """Whether a node is written in C++, and not by torch."""
    grad_fn = getattr(grad_fn, "_wrapped_node", grad_fn)
    is_torchs = getattr(_C._functions, type(grad_fn).__name__, None) is type(grad_fn)
    return not (is_torchs or is_custom_function_node(grad_fn))


def is_recomputed(grad_fn: GradFn) -> bool:
    """Whether a checkpoint that is not reentrant makes the node's saved tensors again."""
    return any(isinstance(each, torch.utils.checkpoint._Holder) for each in saved_by(grad_fn))


def checkpoint_functions() -> list[Any]:
    """The public function, and from torch 2.14 the one that its decorator form calls."""
    names = ("checkpoint", "_checkpoint_impl")
    return [vars(torch.utils.checkpoint)[n] for n in names if n in vars(torch.utils.checkpoint)]


def checkpoint_inputs(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Of a call of either function. The inner one gets them packed, with their keywords."""
    is_packed = [type(each) for each in args[1:]] == [tuple, dict]
    return args[1] if is_packed else args[1:]


ENGINE_ENTRY = torch.autograd.graph._engine_run_backward  # (roots, gradients, retain, create, ...)
ACCUMULATE_GRAD = "torch::autograd::AccumulateGrad"


class _EnteredEngine(_C._ImperativeEngine):
    """Sends code that calls the engine itself, as Megatron's schedules do, through its entry."""

    @property
    def run_backward(self) -> Callable[..., Any]:
        is_entry = sys._getframe(1).f_globals is ENGINE_ENTRY.__globals__
        return super().run_backward if is_entry else _enter_engine


def _enter_engine(
    tensors: Any,
    grad_tensors: Any,
    keep_graph: bool,
    create_graph: bool,
    inputs: Any = (),
    allow_unreachable: bool = False,
    accumulate_grad: bool = False,
) -> Any:
    flags = {"allow_unreachable": allow_unreachable, "accumulate_grad": accumulate_grad}
    return ENGINE_ENTRY(tensors, grad_tensors, keep_graph, create_graph, inputs, **flags)


def engine_with_one_entry() -> tuple[Any, str, object]:
    """Where autograd's engine is kept, and one whose every backward passes `ENGINE_ENTRY`."""
    return torch.autograd.Variable, "_execution_engine", _EnteredEngine()


_VIEWS_AND_CASTS = frozenset(
    f"{name}Backward0"
    for name in "T Transpose Permute View UnsafeView ReshapeAlias AsStrided Alias Split "
    "SplitWithSizes Slice Select Unbind Squeeze Unsqueeze ToCopy".split()
)


def is_view_or_cast(grad_fn: GradFn) -> bool:
    return type(grad_fn).__name__ in _VIEWS_AND_CASTS


def is_compiled_node(grad_fn: GradFn) -> bool:
    return grad_fn.name().startswith("CompiledFunction")


class _RunOnEngineThread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: Callable[[], None], empty: Tensor) -> Tensor:
        ctx.work = work
        return empty.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *unused: Any) -> Any:
        vars(ctx).pop("work")()
        return None, None


ENGINE_THREAD_NODE = "_RunOnEngineThreadBackward"


def run_on_engine_thread(
    device: torch.device, run_engine: Callable[..., Any], work: Callable[[], Any]
) -> Any:
    """Do `work` on the thread that runs the backward of `device`, inside one node of a trace.

    `run_engine` is the original of `ENGINE_ENTRY`. Nothing is allocated on the device.
    """
    results = []
    with (
        _C.DisableTorchFunction(),
        _C._DisableTorchDispatch(),
        torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack(),
        torch.enable_grad(),
    ):
        empty = torch.empty(0, device=device, requires_grad=True)
        root = apply_function(_RunOnEngineThread, lambda: results.append(work()), empty)
        gradient = root.detach()
    run_engine((root,), (gradient,), False, False, (), allow_unreachable=True, accumulate_grad=True)
    return results.pop()


def is_computing_gradients() -> bool:
    """Whether backward is running, and not a checkpoint's recomputation inside it."""
    return _C._current_graph_task_id() != -1 and not torch.is_grad_enabled()


def is_in_custom_backward() -> bool:
    """Whether the node that is running is that of a `torch.autograd.Function`."""
    return isinstance(running_node(), torch.autograd.function.BackwardCFunction)


def backward_keeps_graph() -> bool:
    """Whether the backward that is running was given `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()

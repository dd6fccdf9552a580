"""One forward that shows where a model can be cut, and what each piece costs.

The forward's blocks divide it into positions: position `p` begins when `p` blocks have returned.
Weights on 'meta' get memory for one call at a time, and of equal blocks only the first is run.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import gc
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.weak import WeakTensorKeyDictionary

from inspector import emulation
from inspector.emulation import caveats
from inspector.results.errors import InspectorError, describe
from inspector.runtime.tensors import find_tensors
from inspector.runtime.workloads.step import Step
from inspector.simulation.stage_cuts import Piece
from inspector.torch_compat.allocator import free_cublas_workspaces
from inspector.torch_compat.source_lines import line_of
from inspector.torch_compat.tensors import base_or_self, mapped, version_of

_USE_A_SCRIPT = "Leave pp out, or cut it in a script and use `inspector watch`."


@dataclasses.dataclass(frozen=True)
class Spec:
    """In place of a tensor, in a recorded output."""

    shape: torch.Size
    dtype: torch.dtype

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point


@dataclasses.dataclass
class ForwardMap:
    blocks: list[nn.Module] = dataclasses.field(default_factory=list)  # in the order of their calls
    kinds: list[Hashable] = dataclasses.field(default_factory=list)  # equal for equal blocks
    outputs: dict[nn.Module, Any] = dataclasses.field(default_factory=dict)  # with `Spec`s
    # Of the weights outside the blocks: where each is used.
    positions: dict[Tensor, set[int]] = dataclasses.field(default_factory=dict)
    # Of the modules outside the blocks: where each is called, or its weights are used without it.
    needed_at: dict[nn.Module, set[int]] = dataclasses.field(default_factory=dict)
    overwritten: set[nn.Module] = dataclasses.field(default_factory=set)  # their outputs, in place
    pieces: list[Piece] = dataclasses.field(default_factory=list)  # one for each position
    crossed: set[int] = dataclasses.field(default_factory=set)  # more than a block's output passes

    def sent_at(self, cut: int) -> list[Spec]:
        """What a stage gets that begins with this block."""
        specs: list[Spec] = []
        mapped(Spec, specs.append, self.outputs[self.blocks[cut - 1]])
        return specs


def probe_forward(
    step: Step, blocks: list[nn.Module], device: torch.device, dtype: torch.dtype | None
) -> ForwardMap:
    """`dtype` is the one in which the weights will be used, if it is not their own."""
    probe = _Probe(step.model, blocks, device, dtype)
    try:
        with (
            torch.enable_grad(),
            emulation.unlimited(),
            caveats.ignored(),
            probe.installed(),
            torch.autocast(device.type, step.autocast, step.autocast is not None),
        ):
            step.model(*step.args, **step.kwargs)
    except InspectorError:
        raise
    except Exception as error:
        raise InspectorError(
            f"Looking for a pipeline's cuts raised {describe(error)}, at {line_of(error)}. "
            f"{_USE_A_SCRIPT}"
        ) from error
    return probe.finish()


def forget_probe(device: torch.device) -> None:
    """Leave the allocator as a script that builds only its own stage would find it."""
    gc.collect()
    if device.type == "cuda":
        free_cublas_workspaces()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


class _Probe(TorchFunctionMode):
    def __init__(
        self,
        model: nn.Module,
        blocks: list[nn.Module],
        device: torch.device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self._model, self._blocks, self._device, self._dtype = model, blocks, device, dtype
        self._map, self._flops = ForwardMap(), FlopCounterMode(display=False)
        self._born = WeakTensorKeyDictionary()  # the position of each tensor that has a gradient
        self._known: dict[Hashable, tuple[Any, Piece]] = {}
        self._outer: dict[int, Piece] = collections.defaultdict(Piece)
        self._work = self._saved_bytes = 0
        self._saved, self._weights = WeakTensorKeyDictionary(), WeakTensorKeyDictionary()
        self._is_in_block, self._calls = False, 0  # of outer modules that are running
        self._versions: list[tuple[nn.Module, Tensor, int]] = []
        self._owners = {w: m for m in model.modules() for w in m.parameters(recurse=False)}

    @property
    def _position(self) -> int:
        return len(self._map.blocks)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        inner = {each for block in self._blocks for each in block.modules()}
        with contextlib.ExitStack() as stack:
            for module in self._model.modules():
                is_outer = module not in inner and inner.isdisjoint(module.modules())
                if is_outer and any(True for _ in module.parameters()):
                    stack.enter_context(module.register_forward_pre_hook(self._note_call))
                    stack.enter_context(module.register_forward_hook(self._note_output))
            for block in self._blocks:
                own = vars(block).get("forward")
                stack.callback(_restore_forward, block, own)
                block.forward = functools.partial(self._call_block, block, block.forward)
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._count, lambda _: _))
            if not emulation.emulated_at(self._device):
                stack.enter_context(self._flops)
            self._cost_since()
            with self:
                yield

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") == "__get__" and isinstance(args[0], nn.Parameter):
            return self._attribute_of(args[0], function)
        if not self._is_in_block:
            self._note_use((args, kwargs))
        args, kwargs = mapped(nn.Parameter, self._with_memory, (args, kwargs or {}))
        result = function(*args, **kwargs)
        if not self._is_in_block:
            self._note_birth(result)
        return result

    def _attribute_of(self, weight: Tensor, getter: Any) -> Any:
        """Such as its dtype, for which it needs no memory, or its transpose."""
        stand_in = torch.empty((), dtype=self._dtype_of(weight), device=self._device)
        value = getter(stand_in.expand(weight.shape))
        if not isinstance(value, Tensor):
            return value
        if not self._is_in_block:
            self._note_use(weight)
        return getter(self._with_memory(weight))

    def _dtype_of(self, weight: Tensor) -> torch.dtype:
        return (weight.is_floating_point() and self._dtype) or weight.dtype

    def _with_memory(self, value: Tensor) -> Tensor:
        """Every weight has a gradient here, so that whatever depends on one has one too."""
        dtype = self._dtype_of(value)
        if value.is_meta:
            twin = torch.empty_like(value, dtype=dtype, device=self._device)
            twin = twin if emulation.emulated_at(self._device) else twin.zero_()
        else:
            twin = value.detach().to(dtype)
        self._weights[twin] = None
        return twin.requires_grad_(twin.is_floating_point())

    def _note_use(self, values: Any) -> None:
        for tensor in find_tensors(values):
            if isinstance(tensor, nn.Parameter):
                self._map.positions.setdefault(tensor, set()).add(self._position)
                if not self._calls and tensor in self._owners:
                    self._note_need(self._owners[tensor])
            elif (born := self._born.get(tensor)) is not None:
                self._map.crossed.update(range(born + 1, self._position + 1))

    def _note_birth(self, values: Any) -> None:
        for tensor in find_tensors(values):
            if tensor.requires_grad:
                self._born.setdefault(tensor, self._position)

    def _note_need(self, module: nn.Module) -> None:
        self._map.needed_at.setdefault(module, set()).add(self._position)

    def _note_call(self, module: nn.Module, _: Any) -> None:
        self._calls += 1
        self._note_need(module)

    def _note_output(self, module: nn.Module, _: Any, output: Any) -> None:
        self._calls -= 1
        self._map.outputs.setdefault(module, _specs_in(output))
        self._versions += [(module, each, version_of(each)) for each in find_tensors(output)]

    def _count(self, tensor: Tensor) -> None:
        base = base_or_self(tensor)
        if base not in self._weights and base not in self._saved:
            self._saved[base] = None
            self._saved_bytes += base.nbytes

    def _cost_since(self) -> Piece:
        """The work is the kernels' nanoseconds on an emulated GPU, and elsewhere their FLOPs."""
        work = self._flops.get_total_flops()
        if emulation.emulated_at(self._device):
            reading = emulation.clock().read()
            work = round(1e9 * (reading.computation + reading.memory))
        piece = Piece(work - self._work, 0, self._saved_bytes)
        self._work, self._saved_bytes = work, 0
        return piece

    def _call_block(
        self, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if block in self._map.outputs:
            raise InspectorError(
                f"The model calls a {type(block).__name__} twice, so two stages could need its "
                f"weights. {_USE_A_SCRIPT}"
            )
        self._is_in_block = True
        self._note_use((args, kwargs))
        self._outer[self._position] = self._cost_since()
        kind = (
            type(block),
            *((each.shape, each.requires_grad) for each in block.parameters()),
            *(each.shape for each in find_tensors((args, kwargs))),
        )
        if kind not in self._known:
            specs = _specs_in(forward(*args, **kwargs))
            weights = sum(each.numel() * each.element_size() for each in block.parameters())
            self._known[kind] = specs, self._cost_since()._replace(weight_bytes=weights)
        self._map.outputs[block], _ = self._known[kind]
        self._map.blocks.append(block)
        self._map.kinds.append(kind)
        output = mapped(Spec, self._made_up, self._map.outputs[block])
        self._note_birth(output)
        self._is_in_block = False
        return output

    def _made_up(self, spec: Spec) -> Tensor:
        tensor = torch.empty(spec.shape, dtype=spec.dtype, device=self._device)
        tensor = tensor if emulation.emulated_at(self._device) else tensor.zero_()
        return tensor.requires_grad_().clone() if tensor.is_floating_point() else tensor

    def finish(self) -> ForwardMap:
        self._outer[self._position] = self._cost_since()
        self._map.overwritten = {m for m, t, version in self._versions if version_of(t) != version}
        self._versions.clear()
        weights: collections.Counter[int] = collections.Counter()
        for weight, positions in self._map.positions.items():
            weights.update(dict.fromkeys(positions, weight.numel() * weight.element_size()))
        inner = [*(self._known[kind][1] for kind in self._map.kinds), Piece()]
        self._map.pieces = [
            Piece.total([piece, self._outer[at]._replace(weight_bytes=weights[at])])
            for at, piece in enumerate(inner)
        ]
        return self._map


def _specs_in(output: Any) -> Any:
    return mapped(Tensor, lambda each: Spec(each.shape, each.dtype), output)


def _restore_forward(block: nn.Module, own: Any) -> None:
    del block.forward
    if own is not None:
        block.forward = own

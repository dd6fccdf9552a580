"""One run of one snippet, forward and backward, cut off from every other tensor."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from inspector.engines.inspect.capture.recording import LiveOperand, NodeJob
from inspector.engines.inspect.capture.snippet import flat_view
from inspector.results.graph import Operand, TensorLayout
from inspector.runtime.autocast import blocks_closed, cached_copy, has_open_block, switched_off
from inspector.runtime.interception.patches import autocast_cache_off
from inspector.runtime.tensors import edge_of, outputs_of, walk_graph
from inspector.simulation.costs import UNDEFINED, Incoming
from inspector.torch_compat.autograd import (
    Edge,
    GradFn,
    drain_engine,
    is_custom_function_node,
    leaf_of,
    made_since,
    next_sequence_number,
    run_backward,
)
from inspector.torch_compat.tensors import base_of, base_or_self, is_fake, overrides_off

Namespace = dict[str, Any]
Leaving = Sequence[tuple[int, Tensor | None]]  # gradients on their way out, each with its operand
Disguise = Callable[[int, Tensor], Tensor]  # given an output's position and its gradient


@functools.lru_cache(maxsize=1024)
def _compiled(source: str) -> types.CodeType:
    return compile(source, "<snippet>", "exec")


def is_made(operand: Operand, live: LiveOperand | None) -> bool:
    """Whether the snippet makes this operand, rather than being lent the model's own."""
    if live is None:
        return True
    dense = operand.layout.kind == "dense"
    return live.tensor is not None and dense and (operand.written or is_fake(live.tensor))


def make_operands(job: NodeJob) -> Namespace:
    namespace: Namespace = dict(job.live.objects) if job.live else {}
    exec(_compiled(job.snippet.header), namespace)
    for index, operand in enumerate(job.call.operands):
        live = job.live.operands[index] if job.live else None
        real = live.tensor if live else None
        if is_made(operand, live):
            exec(_compiled(job.snippet.operands[index]), namespace)
            made, values = namespace[f"x{index}"], job.values.get(index)
            if live and real is not None and not is_fake(real):
                values = flat_view(real) if live.values is None else live.values
            if values is not None and values.shape == flat_view(made).shape:
                flat_view(made).copy_(values)
        elif real is not None:
            namespace[f"x{index}"] = real.clone() if operand.written else real
    return namespace


class _StopBackwardError(Exception):
    pass


class _Seed(torch.autograd.Function):
    """Hands the engine the incoming gradients and keeps none, so that they are freed on time."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor | None], *outputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, *unused: Any) -> Any:
        gradients = tuple(ctx.gradients)
        ctx.gradients.clear()
        return None, None, *gradients


class Trial:
    """One run of a snippet. Call `run`, then `seed`, `forget` and `backward`, inside `opened`."""

    def __init__(self, job: NodeJob, operands: Namespace, uncached: Container[int] = ()) -> None:
        """`uncached` are the casts among the operands that the call must make for itself."""
        self._job = job
        self._namespace = dict(operands)
        self._written: list[Tensor] = []
        self._bases: dict[int, Tensor] = {}
        self._exits: dict[Edge | int, int] = {}  # an operand by its edge, or a leaf's by its id
        self._leaves: dict[int, Tensor] = {}
        self._root: Tensor | None = None
        self.operands: list[LiveOperand] = []
        self.outputs: list[Tensor] = []
        self.roots: list[GradFn | None] = []  # of each output, if the snippet made it
        self.seeded_roots: list[GradFn] = []
        self.lacked_cache = False  # its backward asked for autocast's cache, which forward needs
        self._owns_cache = job.live is not None and job.live.casts is not None
        if self._owns_cache and has_open_block():
            self._fill_cache(uncached)
        for index, spec in enumerate(job.call.operands):
            self._add_operand(index, spec)
        # Older than the snippet's autograd nodes and younger than all others, so the engine
        # reaches it exactly when the snippet's backward is over.
        self._finish_line = torch.empty(0, device="cpu", requires_grad=True).clone()
        self.first_grad_fn = next_sequence_number()

    def _fill_cache(self, uncached: Container[int]) -> None:
        """Put the call's casts into autocast's cache, since they are nodes of their own."""
        assert self._job.live and self._job.live.casts is not None
        torch.clear_autocast_cache()
        for cast, weight in self._job.live.casts.items():
            if cast not in uncached:
                dtype = getattr(torch, self._job.call.operands[cast].layout.dtype)
                self._namespace[f"x{cast}"] = cached_copy(self._namespace[f"x{weight}"], dtype)

    def _add_operand(self, index: int, spec: Operand) -> None:
        tensor = self._namespace.get(f"x{index}")
        if tensor is None:
            assert self._job.live
            operand = self._job.live.operands[index]
        else:
            source = self._namespace.get(f"x{index}_base", tensor)
            operand = LiveOperand(source, edge=edge_of(source))
            if spec.written:
                self._written.append(tensor)
                self._bases[id(tensor)] = source
            if source.requires_grad and source.is_leaf:
                self._exits[id(source)] = index
                self._leaves[index] = source
        if operand.edge:
            self._exits.setdefault(operand.edge, index)
        self.operands.append(operand)

    @contextlib.contextmanager
    def opened(self) -> Iterator[Trial]:
        live = self._job.live
        with contextlib.ExitStack() as stack:
            stack.callback(vars(self).clear)  # frees every tensor now, whoever holds the trial
            if self._owns_cache:
                stack.callback(torch.clear_autocast_cache)
            if live:
                stack.callback(live.restore)
                for leaf in self._leaves.values():
                    stack.callback(setattr, leaf, "grad", leaf.grad)
                    leaf.grad = None
                stand_ins = {
                    id(operand.tensor): self._namespace[f"x{index}"]
                    for index, operand in enumerate(live.operands)
                    if operand.tensor is not None and is_fake(operand.tensor)
                }
                stack.enter_context(live.surround(stand_ins))
            yield self

    def run(self) -> None:
        exec(_compiled(self._job.snippet.statement), self._namespace)

    def find_outputs(self) -> None:
        self.outputs = outputs_of(self._namespace["out"], self._written, self._bases)
        for spec in self._job.call.outputs:
            if spec.base_of is not None and spec.base_of < len(self.outputs):
                self.outputs.append(base_or_self(self.outputs[spec.base_of]))
        self.roots = [
            t.grad_fn if t.grad_fn and made_since(t.grad_fn, self.first_grad_fn) else None
            for t in self.outputs
        ]

    def seed(self, incoming: Incoming, disguise: Disguise | None = None) -> dict[int, Tensor]:
        """Attach a gradient to each output that gets one. The caller must not keep them."""
        seeded = [i for i, layout in enumerate(incoming) if layout and self.roots[i] is not None]
        gradients: dict[int, Tensor] = {}
        for index in seeded:
            if (layout := incoming[index]) and layout != UNDEFINED:
                gradient = _gradient_for(layout, self.outputs[index])
                gradients[index] = disguise(index, gradient) if disguise else gradient
        self.seeded_roots = [self.roots[index] for index in seeded]
        if seeded:
            outputs = [self.outputs[index] for index in seeded]
            given = list(map(gradients.get, seeded))
            with overrides_off():
                self._root = _Seed.apply(given, self._finish_line, *outputs)
        return gradients

    def forget(self, empty_data: bool) -> None:
        """Let go of the outputs' memory, and keep their histories.

        Emptying `.data` is safe only where autograd saved aliases, not the tensors themselves.
        """
        for output, spec in zip(self.outputs, self._job.call.outputs, strict=True):
            if (
                empty_data
                and spec.is_new
                and spec.layout.kind == "dense"
                and not output.is_inference()
            ):
                for tensor in (output, base_of(output)):
                    if tensor is not None:
                        tensor.data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        self.outputs = []
        del self._namespace["out"]

    def backward(
        self,
        on_finish: Callable[[], None],
        on_start: Callable[[], None] | None = None,
        before_node: Callable[[GradFn], None] | None = None,
        after_node: Callable[[GradFn, Leaving], None] | None = None,
        on_direct: Callable[[int, Tensor], None] | None = None,
    ) -> None:
        """Run the snippet's own autograd nodes. No gradient gets past its operands.

        `on_direct` takes those that a nested backward is about to put into an operand's `.grad`.
        """
        assert self._root is not None
        nodes, exits = walk_graph(self.seeded_roots, self.first_grad_fn)
        has_history = any(leaf_of(grad_fn) is None for grad_fn, _ in exits)

        def finish(gradients: object) -> None:
            on_finish()
            if has_history:
                raise _StopBackwardError

        with contextlib.ExitStack() as stack:
            for node in nodes:
                ways_out = [self._way_out(edge) for edge in node.next_functions]
                if before_node:
                    stack.enter_context(node.register_prehook(lambda _, n=node: before_node(n)))
                if after_node or any(way is not None for way in ways_out):
                    cut = functools.partial(_cut, node, ways_out, after_node)
                    stack.enter_context(node.register_hook(cut))
            if on_direct and any(map(is_custom_function_node, nodes)):
                for index, leaf in self._leaves.items():
                    accumulator = torch.autograd.graph.get_gradient_edge(leaf).node
                    divert = functools.partial(_divert, accumulator, index, on_direct)
                    stack.enter_context(accumulator.register_prehook(divert))
            if on_start:
                stack.enter_context(self._root.grad_fn.register_hook(lambda *_: on_start()))  # type: ignore[union-attr]
            stack.enter_context(self._finish_line.grad_fn.register_prehook(finish))  # type: ignore[union-attr]
            stack.enter_context(self._outside_autocast())
            try:
                run_backward(self._root, torch.empty(0, device="cpu"))
            except BaseException as error:
                drain_engine()
                if not isinstance(error, _StopBackwardError):
                    raise

    def _way_out(self, edge: Edge) -> int | None:
        """The operand that an edge leads to; -1 for another way out, and None for none."""
        if edge[0] is None or made_since(edge[0], self.first_grad_fn):
            return None
        leaf = leaf_of(edge[0])
        return self._exits.get(edge, -1) if leaf is None else self._exits.get(id(leaf))

    def accumulated(self) -> list[tuple[int, Tensor]]:
        """Gradients that the snippet's backward put straight into `.grad`."""
        return [(index, leaf.grad) for index, leaf in self._leaves.items() if leaf.grad is not None]

    @contextlib.contextmanager
    def _outside_autocast(self) -> Iterator[None]:
        """Leave the autocast that a live call is measured in, as users do before backward."""
        if not (self._job.live and has_open_block()):
            yield
        elif self._owns_cache:
            torch.clear_autocast_cache()
            with switched_off(), blocks_closed():
                yield
        else:
            # A checkpoint's recomputation must cast its weights again, as it does once the cache
            # has been cleared. The rest of forward still needs that cache.
            with switched_off(), autocast_cache_off(lambda: setattr(self, "lacked_cache", True)):
                yield


def _divert(
    accumulator: GradFn, index: int, report: Callable[[int, Tensor], None], gradients: Any
) -> tuple[None]:
    """Report a gradient and swallow it. `accumulator` is held for the nested backward to reuse."""
    if gradients[0] is not None:
        report(index, gradients[0])
    return (None,)


def _cut(
    node: GradFn,
    ways_out: Sequence[int | None],
    report: Callable[[GradFn, Leaving], None] | None,
    gradients: Sequence[Tensor | None],
    incoming: object,
) -> tuple[Tensor | None, ...]:
    pairs = list(zip(ways_out, gradients, strict=True))
    if report:
        report(node, [(way, gradient) for way, gradient in pairs if way is not None and way >= 0])
    return tuple(gradient if way is None else None for way, gradient in pairs)


def _gradient_for(layout: TensorLayout, output: Tensor) -> Tensor:
    if layout.kind != "dense" or layout.shape != output.shape or output.layout is not torch.strided:
        return output.detach().clone()
    return make_gradient(layout)


def make_gradient(layout: TensorLayout) -> Tensor:
    flat = torch.full(
        (layout.span,), 0.01, dtype=getattr(torch, layout.dtype), device=layout.device
    )
    return flat.as_strided(layout.shape, layout.stride).detach()

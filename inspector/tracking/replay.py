"""Reading the trace and the notes from start to end, and following the data through them."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from inspector import _torch_compat as compat
from inspector._torch_compat import Entered, Memory
from inspector.meters.base import Meter
from inspector.schema import Phase
from inspector.tracking import notes
from inspector.tracking.addresses import AddressSpace
from inspector.tracking.categories import apply_label, phase_by_data
from inspector.tracking.history import Block, History, Op
from inspector.tracking.tasks import GradientSum, Task

_BLAS = frozenset(
    f"aten::{name}" for name in "mm addmm bmm baddbmm addbmm mv addmv dot _addmm_activation".split()
)
_NEW_WORK = (compat.ENGINE_TASK, *compat.OPTIMIZER_RANGES)


class _Context(NamedTuple):
    """Where in the step the trace is. Each range has one, or shares the one around it."""

    phase: Phase | None = None
    module: str | None = None
    source: str | None = None
    op: Op | None = None
    is_noted: bool = False  # Python has described the op's operands
    task: Task | None = None
    addition: GradientSum | None = None
    recomputing: bool = False
    makes_graph: bool = True


_Leave = Callable[[], None] | None


def replay(
    trace: Iterable[Entered | Memory | None], notebook: notes.Notebook, meter: Meter, first: int
) -> History:
    """`first` is the sequence number of the first autograd node that the step could make."""
    return _Replay(notebook, meter, first).run(trace)


class _Replay:
    def __init__(self, notebook: notes.Notebook, meter: Meter, first_sequence: int) -> None:
        self._notebook, self._device = notebook, meter.device
        self._history = History()
        self._space = AddressSpace(self._history, meter)
        self._phase: Phase = "forward"  # of the latest op that told
        self._undecided: list[Op] = []
        self._sequences = [first_sequence]  # the first autograd node of each of `_origins`
        self._origins = [Op(None, None, None, None)]

    def run(self, trace: Iterable[Entered | Memory | None]) -> History:
        stack: list[tuple[str, _Context, _Leave]] = [("", _Context(), None)]
        for event in trace:
            name, context, leave = stack[-1]
            if event is None:
                stack.pop()
                if leave:
                    leave()
            elif isinstance(event, Memory):
                self._on_memory(event, name, context)
            else:
                stack.append((event.name, *self._enter(event, name, context)))
        self._decide(self._phase)
        self._space.settle_borrowed()
        return self._history

    def _on_memory(self, event: Memory, parent: str, context: _Context) -> None:
        if event.device != self._device:
            if event.nbytes > 0 and event.device.type != "cpu":
                self._notice(f"The block also used {event.device}, which is not counted.")
        elif event.nbytes < 0:
            self._free(event.address, context)
        elif event.nbytes:
            block = self._space.allocate(event.address, event.nbytes, self._op_at(context))
            block.made_by_blas = parent in _BLAS
            # Only an extension or torch itself allocates inside a module and outside any op.
            block.computed = context.op is None and context.module is not None

    def _free(self, address: int, context: _Context) -> None:
        block = self._space.free(address, self._op_at(context))
        if block and context.task:
            context.task.freed.append(block)

    def _op_at(self, context: _Context) -> Op:
        if context.op:
            return context.op
        # An optimizer's closure runs a whole forward inside its range.
        phase = self._phase if context.phase in (None, "optimizer") else context.phase
        between = Op(None, context.module, context.source, phase, context.recomputing)
        if self._undecided and context.phase is None:
            self._undecided.append(between)
        return between

    def _enter(self, event: Entered, parent: str, context: _Context) -> tuple[_Context, _Leave]:
        if (note := self._notebook.find(event.name)) is not None:
            return self._enter_note(note, context)
        if context.is_noted and not event.name.startswith(_NEW_WORK):
            if context.op and any(b.shape is None and not b.freer for b in context.op.made[-8:]):
                self._space.traced(compat.traced_inputs(event))  # for what the op does not return
            return context, None
        if event.name.startswith(compat.ENGINE_TASK):
            return self._enter_task(event, context)
        if event.name.startswith(compat.OPTIMIZER_RANGES):
            self._phase = "optimizer"
            return _Context("optimizer", source=context.source), None
        task = context.task
        if task and context.op is task.op:
            return self._enter_in_task(event, parent, task, context)
        if "::" not in event.name and event.sequence < 0:
            return context, None  # a range of the user's, and not a custom Function's
        if context.op:
            self._read(context.op, self._space.traced(compat.traced_inputs(event)))
            return context, None
        return self._enter_unseen_op(event, context)

    def _enter_note(self, note: notes.Note, context: _Context) -> tuple[_Context, _Leave]:
        match note:
            case notes.Call():
                return self._enter_call(note, context)
            case notes.Scope():
                for block in self._sighted(note.arguments, context):
                    block.is_argument = True
                backward = context.phase == "backward"
                phase: Phase = "backward" if backward else "forward"
                inner = _Context(phase, note.module, task=context.task, recomputing=backward)
                return inner, None
            case notes.Backward():
                self._space.note_backward()
                return context._replace(makes_graph=note.makes_graph), None
            case notes.Labels():
                for sighting, label in note.entries:
                    apply_label(self._sighted([sighting], context)[0], label)
            case notes.Accumulated() if context.task:
                at = self._space.at
                context.task.accumulate(note.label, at(note.leaf), at(note.gradient))
            case notes.Released() if self._space.is_resident(note.address):
                self._free(note.address, context)
        return context, None

    def _sighted(self, sightings: list[notes.Sighting], context: _Context) -> list[Block]:
        blocks = list(map(self._space.sighted, sightings))
        for block, sighting in zip(blocks, sightings, strict=True):
            made_in_backward = block.maker is not None and block.maker.phase == "backward"
            if sighting.role == "parameter":
                apply_label(block, notes.Label("parameter"))
            elif block.has_weights or block.flows or made_in_backward:
                continue
            elif sighting.role == "leaf":
                block.is_leaf = context.phase != "backward"
            elif sighting.role == "computed":
                block.computed = True
        return blocks

    def _read(self, op: Op, blocks: list[Block]) -> None:
        op.reads += blocks
        for block in blocks:
            block.first_reader = block.first_reader or op
            op.uses_weights = op.uses_weights or block.has_weights

    def _enter_call(self, call: notes.Call, context: _Context) -> tuple[_Context, _Leave]:
        op = context.op
        if op is None:
            phase = "backward" if call.op in notes.BACKWARD_OPS else context.phase
            module = "" if context.module is None else context.module
            op = Op(call.op, module, call.source, phase, context.recomputing)
            self._note_origin(call.sequence, op)
        is_outermost = op is not context.op
        op.source = op.source or call.source  # a Function that was called through an alias
        op.uses_weights = op.uses_weights or call.sealed
        self._read(op, self._sighted(call.operands, context))
        inner = context._replace(source=call.source, op=op, is_noted=not call.sealed)

        def leave() -> None:
            for block, output in zip(
                self._sighted(call.outputs, context), call.outputs, strict=True
            ):
                if block.maker is op and is_outermost:
                    block.shape, block.dtype = output.shape, output.dtype
            if op.uses_weights and op.phase != "backward":
                for block in self._sighted(call.written, context):
                    block.computed = block.computed or not (block.maker is None or block.is_leaf)
            if is_outermost:
                self._finish(op, any(output.role == "computed" for output in call.outputs))

        return inner, leave

    def _enter_unseen_op(self, event: Entered, context: _Context) -> tuple[_Context, _Leave]:
        """An operator that no Python call stands for: an extension's, or a recomputation's."""
        name = event.name.rpartition("::")[2]
        op = Op(name, context.module, context.source, context.phase, context.recomputing)
        op.uses_weights = context.module is not None
        self._read(op, self._space.traced(compat.traced_inputs(event)))
        self._note_origin(event.sequence, op)
        inner = context._replace(op=op, is_noted=True)
        return inner, functools.partial(self._finish, op, False)

    def _finish(self, op: Op, differentiable: bool) -> None:
        if differentiable and op.phase != "backward":
            op.phase = "forward"
        op.phase = op.phase or phase_by_data(op, self._phase)
        if op.phase is None:
            self._undecided.append(op)
        else:
            self._decide(op.phase)
        if op.phase == "optimizer":
            op.module = None
        if op.phase == "forward" and op.uses_weights:
            for block in op.made:
                block.computed = True
        op.reads, op.made = [], []

    def _decide(self, phase: Phase) -> None:
        """Ops that did not tell their phase prepare for the one that follows."""
        for op in self._undecided:
            op.phase = phase
        self._undecided, self._phase = [], phase

    def _note_origin(self, sequence: int, op: Op) -> None:
        if sequence >= self._sequences[-1]:
            self._sequences.append(sequence)
            self._origins.append(op)

    def _enter_task(self, event: Entered, context: _Context) -> tuple[_Context, _Leave]:
        op = Op(event.name.removeprefix(compat.ENGINE_TASK), None, context.source, "backward")
        if event.sequence >= self._sequences[0]:
            origin = self._origins[bisect.bisect_right(self._sequences, event.sequence) - 1]
            op.module, op.source = origin.module, origin.source
        elif event.sequence >= 0:
            self._notice(
                "Backward ran through a forward from before the block. What that forward had "
                "saved is not counted, so put it inside the block too."
            )
        self._decide("backward")
        task = Task(op, is_nested=context.task is not None)
        inner = _Context(
            "backward", op.module, op.source, op, task=task, makes_graph=context.makes_graph
        )
        return inner, task.finish

    def _enter_in_task(
        self, event: Entered, parent: str, task: Task, context: _Context
    ) -> tuple[_Context, _Leave]:
        is_engines = parent.startswith(compat.ENGINE_TASK)
        if event.sequence >= 0 and event.name.startswith("aten::"):  # grad mode is on
            if not context.makes_graph:
                recomputing = context._replace(recomputing=True)
                return self._enter_unseen_op(event, recomputing)
            self._note_origin(event.sequence, task.op)
        blocks = self._space.traced(compat.traced_inputs(event))
        if context.addition:
            context.addition.operands += blocks
        elif is_engines and event.name == task.op.name:
            task.receive(blocks)
        elif is_engines and task.has_run and event.name in ("aten::add", "aten::add_"):
            addition = GradientSum(event.name == "aten::add_", len(task.op.made), blocks)
            inner = context._replace(addition=addition)
            return inner, functools.partial(task.finish_sum, addition)
        return context, None

    def _notice(self, text: str) -> None:
        self._history.notices[text] = None

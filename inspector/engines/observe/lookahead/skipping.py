"""Leaving out a model's work where it cannot be the job's peak.

A call shows nothing new if one of the same form has run with sizes at least as large, and with as
much memory in use. It is then skipped, unless something shows that the script could tell.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from inspector.emulation import untimed
from inspector.emulation.values.reading import known_values
from inspector.engines.observe.counters import Level
from inspector.engines.observe.lookahead.skipped_time import SkippedTime
from inspector.engines.observe.lookahead.stand_in import StandIn
from inspector.engines.observe.model_calls import ModelCall
from inspector.runtime.devices import is_sharded
from inspector.runtime.interception.arguments import Function
from inspector.runtime.tensors import walk_graph
from inspector.torch_compat.autograd import next_sequence_number, sequence_number
from inspector.torch_compat.calls import forward_hooks_of
from inspector.torch_compat.source_lines import is_installed
from inspector.torch_compat.tensors import overrides_off

_MIN_REAL_CALLS = 3
_MIN_ALLOCATIONS = 24  # a smaller call is quicker than its stand-in
_MIN_SKIPS_IN_A_ROW = 24  # or a tenth of all calls. Then one is run, to see that nothing changed
_TREND_PERIODS = 5
_MAX_MASK_ELEMENTS = 2**22
_SAME_FILL = 1.03


class Novelty(enum.IntEnum):
    SEEN = 0
    NEW_SHAPE = 1  # but a larger one has run
    HIGHER = 2  # more memory is in use beside it
    LARGER = 3
    NEW_FORM = 4


class _Ran(NamedTuple):
    sizes: tuple[float, ...]
    level_bytes: int


class _Trend:
    """Whether memory piles up from each period to the next, and whether skipping hides that."""

    def __init__(self) -> None:
        self._rises: collections.deque[tuple[int, int]] = collections.deque(maxlen=_TREND_PERIODS)
        self._level: Level | None = None
        self._is_hidden = False
        self.has_skipped = False  # in this period

    def note(self, level: Level, counts: bool = True) -> None:
        before, self._level = self._level, level
        has_skipped, self.has_skipped = self.has_skipped, False
        if before is None or not counts:
            return
        blocks, nbytes = level.blocks - before.blocks, level.nbytes - before.nbytes
        if not has_skipped:
            self._rises.append((blocks, nbytes))
        elif len(self._rises) == _TREND_PERIODS:
            least_blocks, least_bytes = self._least()
            self._is_hidden |= least_blocks > max(blocks, 0) or least_bytes > 0 >= nbytes

    def _least(self) -> tuple[int, ...]:
        return tuple(map(min, zip(*self._rises, strict=True)))

    @property
    def allows_skipping(self) -> bool:
        is_unclear = 0 < len(self._rises) < _TREND_PERIODS and max(self._least()) > 0
        return not (self._is_hidden or is_unclear)


class _Form:
    """What the calls of one form have shown."""

    def __init__(self, call: ModelCall) -> None:
        self.stand_in, self.trend = StandIn(), _Trend()
        self.largest: list[_Ran] = []  # of which none covers another
        self.shapes: set[tuple[int, ...]] = set()
        self.allocations = range(0)  # the fewest and the most of a call
        self.trained: list[int] | None = None  # positions of the weights that get a gradient
        self.calls = self.real_calls = self.skips_in_a_row = 0
        self.latest_update, self.most_elements = -1, 0
        self.stand_in.is_possible = _may_be_skipped(call)


class _Unchecked(NamedTuple):
    """A real call whose backward is still to come. It holds no node, which would keep tensors."""

    form: _Form
    weights: list[Tensor]
    nodes: range
    outputs: set[int]


class Skipper:
    def __init__(self, level: Callable[[], Level]) -> None:
        self._level = level
        self._forms: dict[Hashable, _Form] = {}
        self._steps = _Trend()
        self._updates = 0
        self._unchecked: dict[int, _Unchecked] = {}
        self._deferred: list[tuple[Callable[[], Any], list[Any]]] = []
        self._has_plain_backward = True
        self._has_run_in_step = False
        self._stepped: set[int] = set()  # ids of optimizers
        self._gradients: list[tuple[Tensor, Tensor]] = []
        self._time, self._update_began = SkippedTime(), 0
        self._graphs: dict[_Form, int] = {}  # since the latest backward, with their elements
        self._has_skipped_graph = False  # since the latest backward
        self.skipped_calls = 0

    def forget_sizes(self) -> None:
        for form in self._forms.values():
            form.largest, form.shapes = [], set()

    def judge(self, call: ModelCall, level: Level, slack_bytes: int) -> tuple[Novelty, _Ran]:
        """`slack_bytes` more may be in use than beside an earlier call."""
        if (form := self._forms.get(call.form)) is None:
            form = self._forms[call.form] = _Form(call)
        fills = _fills(call)
        form.trend.note(level, counts=form.latest_update == self._updates)
        form.latest_update, form.calls = self._updates, form.calls + 1
        wanted = (*call.sizes, *(each / _SAME_FILL for each in fills))
        levels = [each.level_bytes for each in form.largest if _covers(each.sizes, wanted)]
        if not levels:
            novelty = Novelty.LARGER if form.largest else Novelty.NEW_FORM
        elif level.nbytes > max(levels) + slack_bytes:
            novelty = Novelty.HIGHER
        else:
            novelty = Novelty.SEEN if call.sizes in form.shapes else Novelty.NEW_SHAPE
        return novelty, _Ran((*call.sizes, *fills), level.nbytes)

    def is_smaller(self, call: ModelCall) -> bool:
        """Whether a larger call of its form has run."""
        largest = (each.sizes[: len(call.sizes)] for each in self._forms[call.form].largest)
        return any(each != call.sizes and _covers(each, call.sizes) for each in largest)

    def share_of_largest(self, call: ModelCall) -> float:
        """How large its largest tensor is, beside that of any call of its form that has run."""
        return math.prod(call.shape or ()) / max(self._forms[call.form].most_elements, 1)

    def stand_in_for(self, call: ModelCall, run: Function) -> Function | None:
        """What to call in place of `run`, for a call that shows nothing new."""
        form = self._forms[call.form]
        if (
            form.real_calls < _MIN_REAL_CALLS
            or form.allocations.stop < _MIN_ALLOCATIONS
            or form.skips_in_a_row >= max(_MIN_SKIPS_IN_A_ROW, form.calls // 10)
            or not (form.trend.allows_skipping and self._steps.allows_skipping)
            or (call.has_grad and not self._has_plain_backward)
            or torch.cuda.is_current_stream_capturing()
            or (shapes := form.stand_in.shapes_for(call)) is None
        ):
            return None
        positions = range(len(call.weights)) if form.trained is None else form.trained
        with overrides_off():
            weights = [call.weights[at] for at in positions if call.weights[at].requires_grad]

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            form.skips_in_a_row += 1
            form.trend.has_skipped = self._steps.has_skipped = True
            self.skipped_calls += 1
            self._has_skipped_graph |= call.has_grad
            saved: list[Any] = []
            if call.has_grad and form.trained is not None:
                self._deferred.append((functools.partial(run, *args, **kwargs), saved))
            with overrides_off(), self._time.replacing(form, self._note_size(form, call)):
                return form.stand_in.result(call, shapes, weights, saved.clear)

        return stand_in

    def learning(self, call: ModelCall, ran: _Ran, is_new: bool, run: Function) -> Function:
        """`run`, with notes on what it does."""
        form, elements = self._forms[call.form], math.prod(call.shape or ())

        def learn(*args: Any, **kwargs: Any) -> Any:
            if is_new and call.has_grad:
                self._catch_up()
            inner = getattr(call.module, "module", call.module)
            forward = getattr(inner, "__dict__", {}).get("forward")
            first_node, before = next_sequence_number(), self._level().allocations
            with self._time.noting(form, self._note_size(form, call)):
                result = run(*args, **kwargs)
            self._note_allocations(form, self._level().allocations - before)
            # Lightning leads DDP's call to `training_step`, which does more than return a loss.
            form.stand_in.is_possible &= getattr(inner, "__dict__", {}).get("forward") is forward
            with overrides_off():
                outputs = form.stand_in.learn(call, result) if form.stand_in.is_possible else []
                ends = {sequence_number(each.grad_fn) for each in outputs if each.grad_fn}
            if ends:
                nodes = range(first_node, next_sequence_number())
                self._unchecked[id(form)] = _Unchecked(form, call.weights, nodes, ends)
            form.real_calls, form.skips_in_a_row = form.real_calls + 1, 0
            form.shapes.add(call.sizes)
            form.most_elements = max(form.most_elements, elements)
            if not any(_is_within(ran, each) for each in form.largest):
                form.largest = [each for each in form.largest if not _is_within(each, ran)] + [ran]
            self._has_run_in_step |= call.has_grad
            return result

        return learn

    def _note_size(self, form: _Form, call: ModelCall) -> int:
        elements = math.prod(call.shape or ())
        if call.has_grad:
            self._graphs[form] = self._graphs.get(form, 0) + elements
        return elements

    def _note_allocations(self, form: _Form, count: int) -> None:
        """After skips, another number of them means that the model has changed out of sight."""
        fewest, most = (
            (form.allocations.start, form.allocations.stop) if form.calls > 1 else (count, count)
        )
        if form.skips_in_a_row and not 0.9 * fewest <= count <= 1.1 * most:
            form.largest = []
        form.allocations = range(min(fewest, count), max(most, count))

    def _catch_up(self) -> None:
        """Run this step's skipped calls after all: a new one has their saved tensors beside it."""
        deferred, self._deferred = self._deferred, []
        with untimed():  # they have taken their time
            for run, saved in deferred:
                saved.append(run())

    @contextlib.contextmanager
    def backward(self, roots: Sequence[Any], is_plain: bool) -> Iterator[None]:
        self._before_backward(roots, is_plain)
        graphs, self._graphs = self._graphs, {}
        timing = self._time.replacing if self._has_skipped_graph else self._time.noting
        with timing(tuple(graphs), sum(graphs.values())):
            yield
        self._after_backward()

    def _before_backward(self, roots: Sequence[Any], is_plain: bool) -> None:
        """Rule out each form whose graph the loss enters by a side door, such as `self.aux`."""
        self._has_plain_backward &= is_plain
        self._deferred = []
        if not self._unchecked:
            return
        ends = {end for each in self._unchecked.values() for end in each.outputs}
        with overrides_off():
            starts = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
        outside = [node for node in starts if node and sequence_number(node) not in ends]
        nodes, _ = walk_graph(outside, 0, lambda node: sequence_number(node) in ends)
        numbers = list(map(sequence_number, nodes))
        for each in self._unchecked.values():
            each.form.stand_in.is_possible &= not any(number in each.nodes for number in numbers)

    def _after_backward(self) -> None:
        self._has_skipped_graph = False
        unchecked, self._unchecked = self._unchecked, {}
        with overrides_off():
            for form, weights, *_ in unchecked.values():
                gradients = {at: w.grad for at, w in enumerate(weights) if w.grad is not None}
                form.trained = list(gradients)
                # Without any, an optimizer in backward has taken them.
                has_all = gradients or not any(each.requires_grad for each in weights)
                is_dense = all(each.layout is torch.strided for each in gradients.values())
                form.stand_in.is_possible &= bool(has_all) and is_dense

    def before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """In a skipped step, hide the gradients from an optimizer of torch's, so that it idles."""
        has_closure = any(map(callable, [*args[1:], *kwargs.values()]))
        is_torchs = type(optimizer).__module__.startswith("torch.optim.")
        if self._steps.has_skipped and not self._has_run_in_step and is_torchs and not has_closure:
            with overrides_off():
                weights = [w for group in optimizer.param_groups for w in group["params"]]
                pairs = [(weight, weight.grad) for weight in weights if weight.grad is not None]
                state = optimizer.state
                if id(optimizer) in self._stepped and all(
                    not state or w in state for w, _ in pairs
                ):
                    self._gradients = pairs
                    for weight, _ in pairs:
                        weight.grad = None
        self._stepped.add(id(optimizer))
        self._update_began = self._time.position()

    def after_update(self, optimizer: Optimizer, *_: object) -> None:
        pairs, self._gradients = self._gradients, []
        if pairs:
            self._time.repeat(id(optimizer))
        else:
            self._time.note(id(optimizer), self._update_began)
        with overrides_off():
            for weight, gradient in pairs:
                weight.grad = gradient

    def on_step(self, level: Level) -> bool:
        """Says whether all the training calls of the step that has ended were skipped."""
        has_skipped = self._steps.has_skipped and not self._has_run_in_step
        self._steps.note(level)
        self._updates += 1
        self._deferred, self._has_run_in_step = [], False
        return has_skipped


def _covers(sizes: Sequence[float], others: Sequence[float]) -> bool:
    return all(map(operator.ge, sizes, others))


def _is_within(ran: _Ran, other: _Ran) -> bool:
    return _covers(other.sizes, ran.sizes) and other.level_bytes >= ran.level_bytes


def _fills(call: ModelCall) -> list[int]:
    """For each mask or matrix of tokens: how many count, and whether any is padding.

    Some kernels drop the padding, and others make a square mask only if there is some.
    """
    fills = []
    with overrides_off():
        for each in call.tensors:
            if each.dim() > 1 and not each.is_floating_point() and not each.is_nested:
                is_read = each.is_cuda and each.numel() <= _MAX_MASK_ELEMENTS
                values = known_values(each) if is_read and each.layout is torch.strided else None
                count = each.numel() if values is None else int((values > 0).sum())
                fills += [count, int(count < each.numel())]
    return fills


def _may_be_skipped(call: ModelCall) -> bool:
    module = call.module
    # These keep count of forwards and gradients, or keep gradients in buffers of their own.
    is_managed = getattr(module, "gradient_as_bucket_view", False) or is_sharded(module)
    is_managed = is_managed or type(module).__module__.startswith("deepspeed")
    return call.is_plain and not (call.has_grad and is_managed) and not _has_users_hooks(module)


def _has_users_hooks(model: Module) -> bool:
    """Such a hook hands on tensors that are not among the outputs."""
    for hook in (hook for module in model.modules() for hook in forward_hooks_of(module)):
        function = getattr(hook, "func", hook)
        code = getattr(function, "__code__", None) or getattr(
            type(function).__call__, "__code__", None
        )
        if code and not is_installed(code.co_filename):
            return True
    return False

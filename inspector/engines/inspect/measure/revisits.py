"""Measuring live calls again, once it is known what the rest of the step does to them."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator

from inspector.engines.inspect.capture import CaptureConfig, Recording, revisit
from inspector.engines.inspect.measure.schedule import Scheduler
from inspector.results.errors import InspectorError
from inspector.results.graph import Call
from inspector.runtime.headroom import OutOfRoomError
from inspector.runtime.workloads.step import Step
from inspector.simulation.costs import BackwardContext, Cost
from inspector.simulation.ledger import Ledger

# One call's new gradients can change what the call before it gets. That settles in a few rounds.
_MAX_ROUNDS = 4


class Revisits:
    def __init__(
        self, step: Step, config: CaptureConfig, recording: Recording, scheduler: Scheduler
    ) -> None:
        self._step, self._config = step, config
        self._recording, self._scheduler = recording, scheduler
        # By call and context. None if it failed.
        self._tried: dict[tuple[int, BackwardContext], Cost | None] = {}
        self._rounds = 0

    def improve(self, costs: list[Cost], ledger: Ledger) -> bool:
        """Give the scheduler better costs, if there are any. In the end, note what still lacks."""
        graph = self._recording.graph
        misfits = dict(self._misfits(costs, ledger))
        wanted = {index: (graph.nodes[index].call, real) for index, real in misfits.items()}
        self._rounds += 1
        if self._rounds <= _MAX_ROUNDS:
            self._measure([key for key in dict.fromkeys(wanted.values()) if key not in self._tried])
            found = {index: cost for index, key in wanted.items() if (cost := self._tried[key])}
            if found:
                self._scheduler.revisited.update(found)
                return True
        for index in (index for index in misfits if not costs[index].failure):
            graph.note("guessed_gradients", op=graph.op_of(index), source=graph.nodes[index].source)
        return False

    def _misfits(self, costs: list[Cost], ledger: Ledger) -> Iterator[tuple[int, BackwardContext]]:
        graph = self._recording.graph
        for index, (node, cost) in enumerate(zip(graph.nodes, costs, strict=True)):
            if not self._recording.jobs[node.call].measured:
                continue
            real = ledger.contexts.get(index)
            if real is None:  # no gradient reaches it
                abandoned = graph.abandoned_outputs(node)
                histories = sum(output.slot is not None for output in node.outputs)
                if len(abandoned) in (0, histories) and not (graph.own_casts(node) or cost.failure):
                    continue
                nothing = (None,) * len(node.outputs)
                real = BackwardContext(nothing, frozenset(), abandoned, graph.own_casts(node))
            if not cost.holds_for(real):
                yield index, real

    def _measure(self, wanted: list[tuple[int, BackwardContext]]) -> None:
        by_turn = collections.defaultdict(list)
        for number, real in wanted:
            self._tried[number, real] = None
            by_turn[self._recording.jobs[number].turn].append((number, real))

        def measure_now(recording: Recording, latest: int) -> None:
            job = recording.jobs[latest]
            for number, real in by_turn[job.turn]:
                if _outline(job.call) == _outline(self._recording.jobs[number].call):
                    cost = self._scheduler.measure_in(real, recording, job)
                    self._tried[number, real] = None if cost.failure else cost

        if not wanted:
            return
        config = dataclasses.replace(
            self._config,
            measure_now=measure_now,
            report=lambda _: None,
            examiner=None,
            for_planning=False,
            turns=frozenset(by_turn),
        )
        try:
            revisit(self._step, config, self._recording)
        except OutOfRoomError:
            raise
        except InspectorError:  # the model's forward works only once
            pass


def _outline(call: Call) -> tuple[object, ...]:
    """What tells whether a second forward made the same call. With state, it may not."""
    return call.target, call.operands, call.outputs, call.traits[:2]

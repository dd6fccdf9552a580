"""What an audit learns of each call: what it saved, and whether backward reads that.

Equal calls are tested once.
"""

from __future__ import annotations

import torch

from inspector.engines.audit.call_runner import CallRunner
from inspector.engines.audit.dependence import DependenceTest
from inspector.engines.audit.probe import live_masks
from inspector.engines.audit.saved_values import SMALLEST_BYTES, SavedValues, examine
from inspector.engines.audit.taint import UntestableError
from inspector.engines.inspect.capture.recording import NodeJob
from inspector.engines.inspect.capture.saves import Examine
from inspector.results.graph import COMPILED_OPS
from inspector.simulation.costs import Cost

_SEALED = (*COMPILED_OPS, "script")  # each saved tensor would cost a run of the whole region


class AuditListener:
    """Tests calls while the recording runs, because a live call can be run only then."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # By storage. None if it is part of a special tensor.
        self.saved_values: dict[int, SavedValues | None] = {}
        self._verdicts: dict[tuple[int, int], bool | str] = {}  # by the cost's id, and local
        self._masks: set[tuple[int, int]] = set()  # the same, of live calls
        self.positions: dict[tuple[int, int], list[int]] = {}  # the same; see `save_positions`
        self._overwritten: set[tuple[int, int]] = set()  # the same; by the call's backward
        self.random_nodes: set[int] = set()
        self._nodes = 0
        self._draws: list[bytes] = []
        self._latest: tuple[Cost, DependenceTest] | None = None

    def begin_recording(self) -> Examine:
        self.saved_values, self._verdicts, self._masks = {}, {}, set()
        self._overwritten = set()
        self.random_nodes, self._nodes, self._draws = set(), 0, self._generator_states()
        return lambda number, tensor: examine(self.saved_values, number, tensor, self._nodes)

    def on_nodes(self, count: int) -> None:
        if (draws := self._generator_states()) != self._draws:
            self.random_nodes.update(range(self._nodes, count))
        self._nodes, self._draws = count, draws

    def _generator_states(self) -> list[bytes]:
        states = [torch.get_rng_state()]
        if self._device.type == "cuda":
            states.append(torch.cuda.get_rng_state(self._device))
        return [state.numpy().tobytes() for state in states]

    def on_live_call(self, job: NodeJob, cost: Cost) -> None:
        assert job.live
        for keep in cost.keeps:
            local = cost.locals[keep.local]
            lent = job.live.operands[local.position].tensor if local.role == "operand" else None
            if local.nbytes >= SMALLEST_BYTES and not isinstance(lent, torch.nn.Parameter):
                self.verdict(job, cost, keep.local)
        self.forget_operands()
        if not cost.failure and job.call.target.op != "checkpoint":
            self._masks.update((id(cost), local) for local in live_masks(self.runner(job, cost)))

    def runner(self, job: NodeJob, cost: Cost) -> CallRunner:
        return CallRunner(job, cost, self._device)

    def is_live_mask(self, cost: Cost, local: int | None) -> bool:
        return (id(cost), local) in self._masks

    def verdict(self, job: NodeJob, cost: Cost, local: int) -> bool | str:
        """Whether backward reads the local, or why that is not known."""
        if (id(cost), local) not in self._verdicts:
            self._verdicts[id(cost), local] = self._test(job, cost, local)
        return self._verdicts[id(cost), local]

    def may_overwrite(self, job: NodeJob, cost: Cost, local: int) -> bool:
        """Whether backward writes to what it saved, as fused losses do, or could do so unseen."""
        key = id(cost), local
        is_unseen = job.call.target.op not in _SEALED and isinstance(self._verdicts.get(key), str)
        return key in self._overwritten or (job.measured and is_unseen)

    def forget_operands(self) -> None:
        self._latest = None

    def _test(self, job: NodeJob, cost: Cost, local: int) -> bool | str:
        # A checkpoint runs its forward again from what it keeps.
        if cost.failure or job.call.target.op == "checkpoint" or (job.measured and not job.live):
            return True
        if job.has_side_effects:
            return "its backward writes to tensors of its own, which may depend on what it saved"
        if job.call.target.op in _SEALED:
            return "it is compiled or scripted, so audit the model without that"
        if self._latest is None or self._latest[0] is not cost:
            self._latest = None  # first, so that two calls' operands are never alive together
            self._latest = (cost, DependenceTest(self.runner(job, cost)))
        try:
            group = self._latest[1].group_of(local)
            self._overwritten.update((id(cost), n) for n in self._latest[1].flow().overwritten)
            is_read = self._latest[1].reads(group)
        except UntestableError as error:
            return str(error)
        self._verdicts.update({(id(cost), member): is_read for member in group})
        self.positions.update({(id(cost), b): p for b, p in self._latest[1].positions.items()})
        return is_read

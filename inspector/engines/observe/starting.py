"""From a job with a command to its outcome, in this process. `watch` and `fit` both start here."""

from __future__ import annotations

import functools
import os
from typing import Literal

from inspector import emulation, sandbox
from inspector.engines.observe import root
from inspector.engines.observe.script import Script
from inspector.engines.observe.watching import WatchOutcome
from inspector.jobs.job import Job
from inspector.jobs.launching.command import split_assignments
from inspector.jobs.launching.following import Extent
from inspector.jobs.placement import Placement, choose_placement, launched, spans_nodes
from inspector.results.errors import InspectorError
from inspector.sandbox.repeating import Repeat

_NO_TENSOR = (
    "{script} used no tensor, so there is nothing to show. Check its arguments, and its output. "
    "Only a process's main thread is watched, and no child that it forks."
)
_SEVERAL_NODES = (
    "The ranks are on several nodes, and each node would hold back its own changes to files, so "
    "ranks would not see each other's. Add --steps all for a real run, or name the folder that "
    "they share with --writable PATH."
)


class Watch:
    """Making it checks the job, and sets the variables with which its command begins."""

    def __init__(self, job: Job, extent: Extent) -> None:
        self._job, self._extent = job, extent._replace(imbalance=job.imbalance)
        self._variables, self._words = split_assignments(job.command)
        os.environ.update(self._variables)
        self._program = root.program_of(self._words, is_new_process=bool(self._variables))
        is_script = isinstance(self._program, Script) and self._words[0] != "-m"
        has_launcher = job.ranks is None and not is_script
        rank = None if has_launcher else job.rank
        self._played = played_placement(job.ranks, rank, job.gpu, job.gpu_count)
        self.name = self._program.name

    def prepare_process(self, repeat: Repeat | None = None) -> None:
        """Enter the sandbox unless it is a real run, and start the emulated GPU if there is one."""
        job, played = self._job, self._played
        is_made_up = job.gpu is not None or played is not None
        if self._extent.is_whole and not (is_made_up or repeat):
            return
        if not (is_made_up or job.writable) and spans_nodes():
            raise InspectorError(_SEVERAL_NODES)
        values: Literal["real", "made up"] = "made up" if is_made_up else "real"
        enter_sandbox = functools.partial(sandbox.enter, job.writable, values, True, repeat)
        if job.gpu is None:
            enter_sandbox()
        else:
            listed = emulation.count_listed(self._variables) or None
            count = job.gpu_count or (played.per_node if played else listed)
            emulation.start(job.gpu, job.gpu_memory, count, enter_sandbox)
        if repeat and repeat.texts:  # the script itself may be among them
            words = [sandbox.in_mirror(word, also=repeat.texts) for word in self._words]
            self._program = root.program_of(words, is_new_process=bool(self._variables))

    def run(self, show: root.Show) -> WatchOutcome:
        def show_checked(outcome: WatchOutcome, meets_ranks: bool = True) -> WatchOutcome:
            return show(self._checked(outcome), meets_ranks)

        job, has_count = self._job, self._job.gpu_count is not None
        return root.watch(
            self._program, self._extent, self._played, job.rank, job.ranks, has_count, show_checked
        )

    def _checked(self, outcome: WatchOutcome) -> WatchOutcome:
        """The outcome, with an error if it does not answer what was asked."""
        run, error, rank, ranks = outcome.run, outcome.error, self._job.rank, self._job.ranks
        if error and not (isinstance(error, SystemExit) and not error.code):
            return outcome
        if run is None:
            text = _NO_TENSOR.format(script=self.name)
        elif ranks and (count := run.environment.get("ranks")) != ranks:
            text = f"The command starts {count} ranks, and --ranks says {ranks}. Leave --ranks out."
        elif rank and run.environment.get("rank") != rank:
            text = f"{self.name} has no rank {rank}. Say how many it has, with --ranks N."
        else:
            return outcome
        return outcome._replace(run=None, error=InspectorError(text))


def played_placement(
    ranks: int | None, rank: int | None, gpu: str | None, gpu_count: int | None = None
) -> Placement | None:
    """The rank to play, if any. NCCL cannot be emulated, so a launcher's ranks are then played."""
    if gpu is None:
        gpu_count = emulation.emulated_count() or (1 if has_real_gpu() else None)
    is_emulated = gpu is not None or emulation.emulated_count()
    return choose_placement(ranks, rank, gpu_count) or (launched() if is_emulated else None)


def has_real_gpu() -> bool:
    from inspector.runtime.meters.nvml import has_driver

    return has_driver() and os.environ.get("CUDA_VISIBLE_DEVICES") != ""

"""Deciding, as a script goes, what is recorded and when it has been watched for long enough."""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from inspector.emulation import caveats, emulated_count, emulated_gpu, untimed
from inspector.emulation.decisions import failed_check
from inspector.engines.observe import detail
from inspector.engines.observe.allocations import COMPILING
from inspector.engines.observe.counters import Level, Usage, gpu_failures_noted, level_of
from inspector.engines.observe.cycles import collections_noted
from inspector.engines.observe.deaths import ENDING_SIGNALS
from inspector.engines.observe.document import DeviceResult, assemble, ending_of, shortage_in
from inspector.engines.observe.foresight import Foresight
from inspector.engines.observe.host_tensors import HostTensors
from inspector.engines.observe.journal import Journal
from inspector.engines.observe.leaks import (
    HostLeakFinder,
    LeakFinder,
    LiveByMaker,
    unexplained_growth,
)
from inspector.engines.observe.lookahead import SLACK, Lookahead
from inspector.engines.observe.model_calls import ModelCalls
from inspector.engines.observe.moments import MomentLog
from inspector.engines.observe.observer import Observer
from inspector.engines.observe.recording import MemoryRecording
from inspector.engines.observe.script import Stopped
from inspector.engines.observe.setup.loop.notes import LoopNotes
from inspector.engines.observe.step_times import StepTimes
from inspector.engines.observe.steps import WINDOW, Steps
from inspector.jobs.launching.following import Following, leave_unless_played, stop_following
from inspector.jobs.launching.gpu_questions import leave_note
from inspector.jobs.launching.meeting import current_meeting
from inspector.jobs.launching.other_ranks import release_parked, stays_on_joining
from inspector.jobs.placement import Placement
from inspector.jobs.process import Signalled
from inspector.results import schema
from inspector.results.errors import describe
from inspector.results.notices import Notice, add_notices, notice
from inspector.results.run import Run
from inspector.results.trace import Trace
from inspector.runtime import interrupts
from inspector.runtime.environment import describe_environment
from inspector.runtime.generation import middles_skipped
from inspector.runtime.host_memory import collector_paused
from inspector.runtime.interception.arguments import Args, Function, Kwargs
from inspector.runtime.interception.patches import profilers_announced, saving_announced
from inspector.runtime.meters.nvml import has_driver
from inspector.runtime.ranks import saving
from inspector.runtime.ranks.joining import describe_rank, lone_rank_refused, played_on_joining
from inspector.runtime.ranks.peers import PlayedPeers
from inspector.runtime.ranks.playing import SimulatedRank, played_rank, playing
from inspector.runtime.ranks.routing import Routing
from inspector.runtime.ranks.tensor_parallel import tensor_parallel_ranks, undivided_heads
from inspector.runtime.source_text import texts_at
from inspector.simulation.pipeline import StageSteps
from inspector.torch_compat.calls import COMPILER
from inspector.torch_compat.gpu_questions import note_gpu_questions
from inspector.torch_compat.pipelining import is_amid_schedule

_SAVINGS_IN_DETAIL = 2
_BY_HAND = 0  # stands for the optimizer of a script that has none, and so ends a step by backward
_MAX_SECONDS = 2  # of one stretch without detail: on the CPU, the profiler keeps its events
_VISIBLE = "CUDA_VISIBLE_DEVICES"


class Session:
    """Supervises the recording of a script: its steps, its windows, its leaks and its end."""

    def __init__(
        self,
        script: str,
        following: Following,
        played: Placement | None,
        journal: Journal,
        abort: Callable[[], None],
        may_unwind: bool,
    ) -> None:
        """`abort` is for a script that will not stop, and for one whose handlers must not run."""
        self._script, self._abort, self._following = script, abort, following
        self._total = following.extent.steps
        self._journal = journal
        self._journal_device: torch.device | None = None
        self._may_unwind = may_unwind
        self._placement = played
        self._recording = MemoryRecording()
        self._recording.searches.is_on = following.extent.in_detail
        self._observer = Observer(self._recording, self._end_piece, self)
        self._steps, self._leaks = Steps(), LeakFinder()
        self._detail = detail.DetailChoice(following.extent)
        self._host_leaks = HostLeakFinder()
        self._times = StepTimes()
        self._foresight = Foresight(self._leaks)
        self._model_calls = ModelCalls()
        self._moments = MomentLog(self._steps, self._foresight.calls, self._lap)
        self._lookahead = None
        if following.extent.looks_ahead:
            self._lookahead = Lookahead(
                self._steps,
                self._moments,
                self._foresight,
                self._level,
                following.extent.skips,
                self._on_pass_end,
            )
            if self._total:
                self._lookahead.keep_order()
        self._live_on_host: LiveByMaker | None = None
        self._stack = contextlib.ExitStack()
        self._process: int | None = os.getpid()
        self._usage: Usage | None = None  # since the latest update
        self._live: LiveByMaker | None = None  # at the latest update
        self._updated: set[int] = set()  # ids of optimizers
        self._has_optimizer = False
        self._resumed_at = time.monotonic()
        self._notices: dict[Notice, None] = {}
        self._visible: str | None = None
        self._run: Run | None = None
        self.played: SimulatedRank | None = None
        self.peers: PlayedPeers | None = None
        self.stage_steps: dict[int, StageSteps] = {}
        self.is_waiting = True
        self.has_stopped_script = False

    def begin(self) -> None:
        # It takes references to parts of torch as it loads, which must not be our replacements.
        with collector_paused():  # it would walk all that is imported, several times over
            importlib.import_module(COMPILER)
        enter, recording = self._stack.enter_context, self._recording
        for number in (signal.SIGINT, *ENDING_SIGNALS):
            enter(interrupts.deferred(catchable=True, number=number))
        self._caveats = enter(caveats.collected())
        if self._placement:
            enter(playing(self._placement, self._peers_of(self._placement)))
        elif emulated_gpu() and self._following.is_trial:
            enter(played_on_joining(self._on_joining, self._peers_of))
        else:
            enter(lone_rank_refused())
        saving.install()
        if self._following.extent.also_on:
            note_gpu_questions(leave_note)
        enter(recording.peaks.installed())
        enter(profilers_announced(self._step_aside))
        enter(collections_noted(recording.annotations))
        enter(self._leaks.installed())
        enter(self._observer.installed())
        enter(gpu_failures_noted(recording.gpu_failures))
        enter(saving_announced(self._on_saving))
        self._times.start()
        self._stack.callback(self._times.stop)
        if self._lookahead:
            enter(self._lookahead.installed(self._stop))
        if self._following.extent.notes_loop:
            self._observer.loop = enter(LoopNotes().installed())
        if emulated_gpu():
            enter(middles_skipped(lambda: self._notices.setdefault(notice("skipped_tokens"))))
        # The profiler starts a GPU's driver, which then reads CUDA_VISIBLE_DEVICES for good.
        if emulated_gpu() or not has_driver():
            self.on_first_call()

    def _on_joining(self, rank: int) -> None:
        if stays_on_joining(self._following, rank):
            self._journal.abandon()
        else:
            leave_unless_played(self._following, rank)

    def _peers_of(self, placement: Placement) -> PlayedPeers:
        self.peers = PlayedPeers(placement, self._on_stage, self._stop_with_peer)
        return self.peers

    def _on_stage(self) -> None:
        """This rank has turned out to be a stage, which keeps step with the others."""
        played, meeting = played_rank(), current_meeting()
        assert played and meeting
        played.messages.listeners.append(self._times.note_message)
        if self._lookahead:
            self._total = None
            self._lookahead.keep_order(lambda: len(meeting.stages))

    def _stop_with_peer(self) -> NoReturn:
        if self.has_stopped_script:  # it has caught `Stopped`, and waits again
            self._abort()
        self._stop()
        raise Stopped

    def on_first_call(self) -> None:
        self.is_waiting, self._visible = False, os.environ.get(_VISIBLE)
        if self._is_on:
            self._recording.resume(True, self._steps.current)

    def _end_piece(self) -> None:
        with self._paused():
            self._resume()

    def on_forward(self, run: Function, args: Args, kwargs: Kwargs) -> Function:
        """Returns what to call in place of `run`, which calls a module from outside any other."""
        self.on_work()
        if not self._is_on:
            return run
        self._foresight.calls.note_forward(args[0], (args[1:], kwargs))
        if call := self._model_calls.describe(args[0], args[1:], kwargs):
            self._moments.on_forward(call)
            if self.peers:
                self.peers.note_model_call()
            self._times.note_call(call, self._steps.current)
            if self._moments.current == "evaluation":
                self._times.note_evaluation()
            if self._detail.is_window and not (
                self._following.extent.in_detail or self._steps.rows
            ):
                self._recording.owners.search(args[0])
                self._detail.is_window = False
        if self._lookahead and call:
            must_run = self._detail.is_window and len(self._steps.rows) >= WINDOW
            run, may_be_peak = self._lookahead.on_forward(call, run, must_run)
            self._set_detail(
                may_be_peak or (self._detail.may_be_peak and self._lookahead.is_in_pass)
            )
        elif not (self._lookahead or self._recording.is_in_detail):
            is_evaluation = not (torch.is_grad_enabled() or args[0].training)
            is_first = is_evaluation and self._detail.begins_first_evaluation()
            if is_first or time.monotonic() - self._resumed_at > _MAX_SECONDS:
                self._end_piece()
        return run

    def around_backward(self, run: Callable[[], Any], args: Args, kwargs: Kwargs) -> Any:
        self._moments.on_backward()
        if not (self._lookahead and self._is_on):
            return run()
        with self._lookahead.backward(args, kwargs):
            result = run()
        if not (self._has_optimizer or self._recording.owners.optimizers or is_amid_schedule()):
            self._on_updates({_BY_HAND})
        return result

    def _on_saving(self, writes: bool) -> None:
        def note() -> None:
            self._times.note_saving()
            if self._moments.on_saving(writes) <= _SAVINGS_IN_DETAIL and emulated_gpu():
                self._set_detail(True)

        if self._is_on and self._steps.rows:
            self._observer.between_calls(note)

    def _on_pass_end(self) -> None:
        """What follows an evaluation's last batch often joins its results."""
        if self._is_on and self._steps.rows:
            self._observer.between_calls(lambda: self._set_detail(True))

    def _set_detail(self, may_be_peak: bool) -> None:
        self._detail.may_be_peak = may_be_peak
        if self._detail.is_on() != self._recording.is_in_detail and self._recording.may_profile:
            self._end_piece()

    @property
    def _gpu_index(self) -> int | None:
        if (device := self._recording.device).type == "cuda":
            return device.index
        return torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def _level(self) -> Level:
        return Level() if (index := self._gpu_index) is None else level_of(index)

    def _lap(self) -> int:
        return 0 if (index := self._gpu_index) is None else self._recording.peaks.lap(index)

    def on_work(self) -> None:
        """Stop the script if it has made enough steps. The last has ended with its logging."""
        if self._is_done:
            self._stop()

    def _stop(self) -> None:
        if self._is_on:
            self.has_stopped_script = True
            if (meeting := current_meeting()) and meeting.is_first and meeting.stages:
                meeting.leave(ending="stopped")  # its `finally` blocks must wait for no stage
            self._foresight.before_stopping(self._recording.owners.optimizers.values())
            self._conclude(None)
            if not self._may_unwind:
                self._abort()
            raise Stopped

    def on_update(self, optimizers: list[Optimizer]) -> None:
        self._has_optimizer = True
        self._on_updates(set(map(id, optimizers)))

    def _on_updates(self, updated: set[int]) -> None:
        if self.has_stopped_script:  # it has caught `Stopped`, and trains on
            self._abort()
        self.on_work()
        if not self._is_on:
            return
        stop_following()
        before = len(self._steps.rows)
        self._updated |= updated
        if self._steps.begins_anew(updated):
            self._end_step()
            self.on_work()
        # A collection in between would free the tensors whose holders are to be found.
        with collector_paused(), untimed():
            self._note_update(updated)
            self._find_leaks()
            self._foresight.note_step(self._steps.latest, len(self._steps.rows))
            if len(self._steps.rows) > before:
                if self._lookahead:
                    self._recording.replay.piling.update(self._leaks.piles())
                    self._lookahead.on_step()
                self._moments.on_step()

    def _note_update(self, updated: set[int]) -> None:
        recording, steps = self._recording, self._steps
        with self._paused():
            usage, self._usage = self._usage, None
            is_whole = self._detail.is_window and recording.is_in_detail
            self._live = self._leaks.live_allocations(recording.replay) if is_whole else None
            if recording.is_in_detail:
                recording.replay.note_update()
            self._live_on_host = None
            if is_whole and (host := self._host):
                host.note_update()
                self._live_on_host = self._host_leaks.live_allocations(host)
            self._note_caught_failure()
            if steps.note_update(updated, set(self._recording.owners.optimizers), usage):
                self._end_step()
            self._detail.on_update()
            self._resume()

    def _find_leaks(self) -> None:
        recording, steps = self._recording, self._steps
        with interrupts.held():
            serials = recording.watcher.serials
            self._leaks.judge(recording.replay, steps.rows, serials, str(recording.device))
            if host := self._host:
                self._host_leaks.judge(host, steps.rows, serials, "cpu")
        if not self._detail.is_window:
            self._leaks.end_window()
            self._host_leaks.end_window()

    def end(self, error: BaseException | None) -> Run | None:
        """Stop watching, and return the run, or None if no tensor was seen."""
        try:
            self.played = played_rank()
            self._conclude(error)
        finally:
            with contextlib.suppress(KeyboardInterrupt, Signalled):  # too late to end anything
                self._stack.close()
        return self._run

    def _conclude(self, error: BaseException | None) -> None:
        if self._is_on and not self.is_waiting:
            self._process = None
            with collector_paused(), interrupts.held():
                self._run = self._finish(error)

    @property
    def _host(self) -> HostTensors | None:
        """The host's tensors, if they are not the main device's."""
        return None if self._recording.device.type == "cpu" else self._recording.host

    @property
    def _is_done(self) -> bool:
        if self._total is not None or not self._lookahead:
            return self._total is not None and len(self._steps.rows) >= self._total
        # On the CPU its values are real, and its steps take their real time.
        is_on_cpu = self._recording.device.type == "cpu" and len(self._steps.rows) >= WINDOW
        return is_on_cpu or self._lookahead.is_over

    @property
    def _is_on(self) -> bool:
        """Whether watching goes on. It does not after the end, nor in a forked child."""
        return os.getpid() == self._process

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """Pause the recording. The block must call `_resume`, unless it ends the watching."""
        with collector_paused(), interrupts.held():
            device, usage = self._recording.device, self._recording.pause(self._steps.current)
            if self._recording.device != device:
                earlier = Usage(0, 0, 0) if device.type == "cpu" else None
                self._steps.rows = [earlier for _ in self._steps.rows]
                self._usage = None
                self._leaks.reset()
            self._usage = self._usage.followed_by(usage) if self._usage and usage else usage
            calls = self._observer.take_calls()
            self._detail.calls += calls if self._recording.is_in_detail else 0
            yield

    def _resume(self) -> None:
        self._write_journal()
        self._recording.resume(self._detail.is_on(), self._steps.current)
        self._resumed_at = time.monotonic()

    def _write_journal(self) -> None:
        device, steps = self._recording.device, self._steps
        if device != self._journal_device:
            self._journal_device = device
            self._journal.begin(describe_environment(device, False) | describe_rank(device))
        reserved = self._recording.replay.log.reserved_bytes if device.type == "cuda" else None
        self._journal.note(steps.rows, self._usage.peak_bytes if self._usage else 0, reserved)

    def _end_step(self) -> None:
        ahead, played = self._lookahead, played_rank()
        if played and played.routing.is_uneven:
            self._times.note_uneven_routing()
        self._times.note_end(
            self._steps.current,
            is_hurried=bool(ahead and ahead.is_hurried),
            has_cut=bool(ahead and ahead.epochs.has_cut),
        )
        self._steps.end_round()
        if self.peers and len(self._steps.rows) == 1:
            release_parked()
        if played:
            played.collectives.end_step()
            self._route(played.routing)
        self._leaks.note_step(self._live, self._steps.rows[-1], self._recording.watcher.serials)
        self._host_leaks.note_step(self._live_on_host, None, self._recording.watcher.serials)
        by_bytes = not (self._lookahead and self._foresight.calls.shapes_vary)
        self._detail.on_step(self._steps.rows, by_bytes)

    def _route(self, routing: Routing) -> None:
        was_even, usage = not routing.is_uneven, self._steps.rows[-1]
        routing.imbalance = self._following.extent.imbalance
        routing.end_scripts_step(usage and usage.peak_bytes)
        if was_even and self._lookahead and routing.has_missed_largest:
            self._lookahead.forget_sizes()

    def _note_caught_failure(self) -> None:
        if self._recording.failure:
            if not any(each.code == "caught_out_of_memory" for each in self._notices):
                self._notices[notice("caught_out_of_memory", step=self._steps.current)] = None
            self._recording.forget_failure()

    def _step_aside(self) -> None:
        """Stop profiling for the script's own profiler. Torch allows one at a time."""
        if self._recording.may_profile and self._is_on:
            if self.is_waiting:
                self.on_first_call()
            with self._paused():
                self._recording.may_profile = False
                self._resume()
            is_cpu = self._recording.device.type == "cpu"
            code = "own_profiler_on_cpu" if is_cpu else "own_profiler"
            self._notices[notice(code, step=self._steps.current)] = None

    def _finish(self, error: BaseException | None) -> Run | None:
        recording, steps = self._recording, self._steps
        ending = "stopped" if self.has_stopped_script else ending_of(error)
        if played := played_rank():
            played.routing.imbalance = self._following.extent.imbalance
        recording.follows_failure = ending == "out_of_memory"
        with self._paused():
            if ending != "out_of_memory":
                self._note_caught_failure()
            recording.catch_up(steps.current, recording.failure)
            if recording.may_profile:  # for the owners of what has come since the last census
                recording.resume(True, steps.current)
                recording.owners.search()
                recording.searches.after_failure(shortage_in(error))
                recording.pause(steps.current)
        with self._observer.lifted():
            if self._lookahead:
                recording.replay.space.drop_spikes(SLACK)
            logs = {device: replay.finish() for device, replay in recording.replays().items()}
            is_empty = recording.may_profile and not logs[recording.device].blocks
            if is_empty and ending != "out_of_memory":
                return None
            results = {device: DeviceResult(log, device, None) for device, log in logs.items()}
            return Run(self._document(results, error, ending))

    def _document(
        self,
        results: dict[torch.device, DeviceResult],
        error: BaseException | None,
        ending: schema.Ending,
    ) -> schema.RunDocument:
        recording, steps, settings = self._recording, self._steps, self._observer.settings
        main, last_step = results[recording.device], steps.current
        steps.end_round()
        leaks, piles = self._leaks.leaks(steps.rows), self._leaks.piles(steps.rows)
        if any(leak["holder_kind"] == "cycle" for leak in leaks):  # its row says that better
            main.log.notices = {n: None for n in main.log.notices if n.code != "collected_cycles"}
        optimizers = recording.owners.optimizers.items()
        idle = [each for key, each in optimizers if key not in self._updated]
        for each in idle:  # its first step may have run out of memory
            settings.note_optimizer(each)
        first = _notices_on_figures(main.trace, error, ending)
        last = [
            *self._notices,
            *([] if leaks or piles or recording.replay.piling else unexplained_growth(steps.rows)),
        ]
        if self._detail.has_run_out:
            last.insert(0, notice("too_many_calls", calls=detail.MAX_CALLS))
        if idle and self.has_stopped_script:
            last.append(notice("idle_optimizer", optimizer=type(idle[0]).__name__))
        if os.environ.get(_VISIBLE) != self._visible and has_driver():
            last.append(notice("late_visible_devices"))
        is_counted = self._following.has_gpu_count or self._following.ranks
        if self._placement and self._placement.ranks == 1 == emulated_count() and not is_counted:
            last.append(notice("one_rank"))
        last += self._caveats.notices()
        model = recording.owners.model if isinstance(error, Exception) else None
        if model is not None and (reason := undivided_heads(model, tensor_parallel_ranks(model))):
            last.insert(0, notice("undivided_heads", reason=reason))
        document = assemble(recording, results, settings, error, first, last)
        document["model"] = document["model"] or self._script
        document["script"] = schema.ScriptRecord(name=self._script, ending=ending)
        if recording.device.type == "cuda":
            document["script"]["moments"] = self._moments.finish(ending == "out_of_memory")
            if self._steps.rows:
                document["script"]["backwards_per_step"] = self._moments.first_backwards
        if loop := self._observer.loop:
            document["script"]["loop"] = loop.record(recording.device)
        if error and (line := failed_check(error)):
            document["script"]["failed_check"] = line
        if self._host:
            document["script"]["searched_host"] = True
            leaks += self._host_leaks.leaks(steps.rows)
        document["steps"], document["leaks"] = steps.table(), leaks
        sources = [span.source for span in main.trace.spans] + [leak["source"] for leak in leaks]
        if failure := document["out_of_memory"]:
            failure["step"] = last_step
            for moment in document["script"].get("moments", [])[:1]:  # not the model's last call
                moment["source"] = failure.get("user_source") or moment["source"]
            sources.append(failure["source"])
        document["lines"] = texts_at(sources)
        if self._lookahead:
            self._lookahead.describe(document)
        has_all = bool(self._lookahead and self._lookahead.has_run_longest(ending == "finished"))
        self._foresight.complete(document, [*steps.rows, self._usage], self._moments.seen, has_all)
        epoch = self._lookahead.epochs.scores if self._lookahead else None
        self._times.describe(document, epoch, self._following.extent.also_on)
        if "step_time" in document:
            add_notices(document, self._caveats.time_notices())
        if self.peers and self.peers.is_stage:
            if self._has_optimizer:  # or else its backwards have counted as steps
                self.stage_steps = self._times.stage_steps(self._following.extent.also_on)
            if self.peers.stage is not None:
                document["environment"]["stage"] = self.peers.stage
        return document


def _notices_on_figures(
    trace: Trace, error: BaseException | None, ending: schema.Ending
) -> Iterator[Notice]:
    if ending == "out_of_memory":
        yield notice("out_of_memory")
    elif isinstance(error, Signalled) and error.stack:
        source = f"{error.stack[-1].filename}:{error.stack[-1].lineno}"
        yield notice("script_crashed", signal=str(error), source=source)
    elif ending == "raised" and error:
        yield notice("script_raised", error=describe(error))
    if trace.peak_event["phase"] == schema.UNKNOWN and ending != "out_of_memory":
        yield notice("peak_without_detail")
    if trace.peak_event["op"] == COMPILING:
        yield notice("peak_in_compiling")

"""Playing one rank of a cluster in this process, on torch's fake process group.

Nothing is sent anywhere, and whatever would wait for another rank raises an error instead.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from inspector import emulation
from inspector.emulation.catalogue import NCCL_GROUP_BYTES, nccl_allowance
from inspector.emulation.values.routers import favours_decided_by
from inspector.jobs.job import Job
from inspector.jobs.launching import other_ranks
from inspector.jobs.launching.launch import LOCAL_RANK, RANK
from inspector.jobs.launching.meeting import Meeting, current_meeting
from inspector.jobs.placement import Placement
from inspector.results.errors import InspectorError
from inspector.results.notices import Notice, notice
from inspector.runtime import interrupts
from inspector.runtime.interception.arguments import Args, Function, Kwargs
from inspector.runtime.interception.patches import other_ranks_replaced, rendezvous_replaced
from inspector.runtime.ranks import broadcasts, fake_collectives, spawned, twin_files
from inspector.runtime.ranks.contexts import GpuVisits
from inspector.runtime.ranks.matching import CollectiveCounts
from inspector.runtime.ranks.messages import Messages, Peers, Twins, is_in_pipeline, refuse_to_wait
from inspector.runtime.ranks.peers import PlayedPeers
from inspector.runtime.ranks.routing import Routing
from inspector.runtime.ranks.true_collectives import TrueCollectives
from inspector.torch_compat import distributed
from inspector.torch_compat.dispatcher import unobserved
from inspector.torch_compat.distributed import Collective
from inspector.torch_compat.source_lines import current_line, script_line

_MAX_SLEEP_SECONDS = 30

_playing: list[SimulatedRank] = []


def played_rank() -> SimulatedRank | None:
    return _playing[-1] if _playing else None


def routing_for(job: Job) -> Routing:
    """The played rank's, with the job's imbalance. Without one, it never finds experts."""
    routing = _playing[-1].routing if _playing else Routing()
    routing.imbalance = job.imbalance
    return routing


def _twin_files() -> twin_files.TwinFiles | None:
    return _playing[-1].twin_files if _playing else None


@contextlib.contextmanager
def playing(placement: Placement, peers: Peers | None = None) -> Iterator[SimulatedRank]:
    if not dist.is_available():
        raise InspectorError("This build of torch has no torch.distributed. Leave --ranks out.")
    played = SimulatedRank(placement, peers)
    with (
        rendezvous_replaced(played.on_rendezvous),
        other_ranks_replaced(played),
        distributed.collectives_handled(played.on_collective, distributed.BACKEND_KEYS),
        favours_decided_by(played.routing.favour_for),
        played.closing,
    ):
        try:
            _playing.append(played)
            yield played
        finally:
            _playing.remove(played)
            played.close()


@functools.cache
def _local_store_type() -> type:
    class TCPStore(dist.HashStore):
        """In place of a store on a port. No other rank would connect to it."""

        def __init__(self, host_name: str, port: int, *_: Any, **__: Any) -> None:
            super().__init__()
            self.host, self.port = host_name, port

    return TCPStore


class SimulatedRank:
    def __init__(self, placement: Placement, peers: Peers | None) -> None:
        self.placement, self.store_type = placement, _local_store_type()
        self._has_joined = False
        # By the name of a group on NCCL: its device, and its allowance.
        self._communicators: dict[str, tuple[torch.device, int]] = {}
        self.messages = Messages(placement, peers or Twins(self._refuse_to_wait))
        self._unreceived: str | None = None  # the first line that lacked another rank's object
        self._slept: tuple[str, float] = ("", 0)  # at which line since the last collective
        self._bound_gpu: int | None = None  # by `init_process_group`, which a fake group forgets
        self._is_sending_objects = False
        self.routing, self.collectives = Routing(), CollectiveCounts()
        self._true = (
            TrueCollectives(peers, placement.ranks) if isinstance(peers, PlayedPeers) else None
        )
        self.twin_files = twin_files.TwinFiles(placement)
        self.visits, self.closing = GpuVisits(), contextlib.ExitStack()
        if (meeting := current_meeting()) and not meeting.is_first:
            self.closing.enter_context(self.visits.installed())

    @property
    def nccl_bytes(self) -> int:
        return sum(nbytes for _, nbytes in self._communicators.values())

    def nccl_bytes_by_device(self) -> dict[str, int]:
        sizes: collections.Counter[str] = collections.Counter()
        for device, nbytes in self._communicators.values():
            sizes[str(device)] += nbytes
        return dict(sizes)

    def close(self) -> None:
        for device, nbytes in self._communicators.values():
            emulation.set_aside(device, -nbytes)

    def notices(self) -> list[Notice]:
        if self.placement.ranks == 1:
            return []
        if not self._has_joined:
            return [notice("no_process_group", ranks=self.placement.ranks)]
        lacking = [notice("unreceived", source=self._unreceived)] if self._unreceived else []
        if self._true and self._true.has_no_twins:
            return lacking
        return [*lacking, *self.routing.notices(), notice("played_rank")]

    def on_rendezvous(self, original: Function, args: Args, kwargs: Kwargs) -> Any:
        given = _bound(original, args, kwargs)
        self._check_joining(given["rank"], given["world_size"])
        return iter([(dist.HashStore(), self.placement.rank, self.placement.ranks)])

    def on_new_group(self, original: Function, args: Args, kwargs: Kwargs) -> Any:
        given = _bound(original, args, kwargs)
        if not dist.is_initialized():
            self._check_joining(given["group_rank"], given["group_size"])
            self._has_joined = True
            self._bound_gpu = getattr(given.get("device_id"), "index", None)
            if (meeting := current_meeting()) and not meeting.has_left(meeting.rank):
                meeting.has_joined, meeting.while_waiting = True, interrupts.check
                meeting.barrier()
        return distributed.make_fake_group(original, given)

    def on_spawn(self, original: Function, args: Args, kwargs: Kwargs) -> None:
        """Of the processes that the script would start, this one plays its own."""
        given, own = _bound(original, args, kwargs), self.placement
        index = {own.per_node: own.local_rank, own.ranks: own.rank}.get(given["nprocs"])
        if index is None or not given["join"]:
            raise InspectorError(
                f"{current_line()} starts {given['nprocs']} processes, and {own.ranks} ranks are "
                "played. Give --ranks that number, and let spawn join them."
            )

        other = LOCAL_RANK if given["nprocs"] == own.per_node else RANK
        other_ranks.start_spawned(
            functools.partial(spawned.words_for, given["fn"], other, given["args"])
        )
        given["fn"](index, *given["args"])

    def _check_joining(self, rank: int, ranks: int) -> None:
        own = self.placement
        if rank not in (-1, own.rank) or ranks not in (-1, own.ranks):
            raise InspectorError(
                f"{current_line()} joins as rank {rank} of {ranks}, but rank {own.rank} of "
                f"{own.ranks} is played. Make --ranks and --rank agree with the script, or let it "
                "read RANK and WORLD_SIZE."
            )

    def on_collective(self, call: Collective) -> Any:
        group, self._slept = call.group, ("", 0)
        if call.peer is not None and not 0 <= call.peer < group.size():
            raise InspectorError(
                f"{current_line()} needs rank {call.peer}, which does not exist: its group has "
                f"the ranks 0 to {group.size() - 1}. Check the script, or give more --ranks."
            )
        is_message = call.kind in ("send", "receive")
        if is_message and not self.messages.peers.are_stages and is_in_pipeline():
            raise InspectorError(
                f"{current_line()} waits for another stage of a pipeline, which cannot be started "
                "from here. Give a script to `inspector watch --ranks N`, with no launcher before "
                "Inspector, or give a target --shard pp=N."
            )
        is_gloo = call.device.type == "cpu" or dist.get_backend(group) == "gloo"
        if not is_gloo and group.size() > 1 and group.group_name not in self._communicators:
            self._allow_for_nccl(group.group_name, call.device)
        with unobserved(), emulation.untimed():
            scratch = fake_collectives.backends_scratch(call, is_gloo)
            if not (self._true and self._true.fill_outputs(call)):
                fake_collectives.fill_outputs(call)
            self.routing.note_collective(call)
        self.collectives.note(call)
        messages = self.messages.post(call) if is_message else []
        is_between_stages = any(each.is_between_stages for each in messages)
        if not (is_gloo or is_between_stages) and emulation.emulated_at(call.device):
            fake_collectives.take_time(call, self.placement.per_node)
        if call.kind == "barrier" and group.size() > 1:
            twin_files.listen(_twin_files)
            if group.size() == self.placement.ranks and (meeting := _joined_meeting()):
                meeting.barrier(script_line())
        if is_message:
            return call.finished([], messages)
        return call.finished(scratch if is_gloo and call.kind == "reduce_scatter" else [])

    def on_barrier(self, original: Function, args: Args, kwargs: Kwargs) -> Any:
        given = _bound(original, args, kwargs)
        if self._bound_gpu is not None and given["device_ids"] is None:
            given["device_ids"] = [self._bound_gpu]
        return original(**given)

    def on_broadcast(self, original: Function, args: Args, kwargs: Kwargs) -> Any:
        result, given = original(*args, **kwargs), _bound(original, args, kwargs)
        group, source = _group_and_source(given)
        if source is not None and not self._is_sending_objects and (meeting := _joined_meeting()):
            broadcasts.share_tensor(meeting, group, source, given["tensor"])
        return result

    def _allow_for_nccl(self, group_name: str, device: torch.device) -> None:
        """The GPU's own allowance is from whole jobs, so only the first group takes it."""
        nbytes = NCCL_GROUP_BYTES
        if device.type == "cuda" and not self._communicators:
            nbytes = nccl_allowance(torch.cuda.get_device_name(device))
        self._communicators[group_name] = device, nbytes
        emulation.set_aside(device, nbytes)

    def on_wait(self, original: Function, args: Args, kwargs: Kwargs) -> Any:
        self.messages.wait(distributed.messages_in(args[0]))
        return original(*args, **kwargs)

    def on_sender(self, original: Function, args: Args, kwargs: Kwargs) -> Any:
        """Which rank of its group a receive from any rank has heard from."""
        for message in distributed.messages_in(args[0]):
            if message.peer is not None:
                return dist.get_group_rank(message.group, message.peer)
        return original(*args, **kwargs)

    def on_objects(self, original: Function, args: Args, kwargs: Kwargs) -> Any:
        """A broadcast or a scatter of objects. Without its sender, a receiver keeps its own."""
        given = _bound(original, args, kwargs)
        group, source = _group_and_source(given)
        objects, scattered = next(iter(given.values())), given.get("scatter_object_input_list")
        meeting = _joined_meeting()
        if source == self.placement.rank and meeting:
            broadcasts.send_objects(meeting, group, scattered or objects)
        if source is None or source == self.placement.rank:
            try:
                self._is_sending_objects = True
                return original(*args, **kwargs)
            finally:
                self._is_sending_objects = False
        torch.empty(1, device=distributed.object_device(group))  # they arrive on the current GPU
        if meeting and (sent := broadcasts.receive_objects(meeting, group, source)):
            is_scatter = "scatter_object_input_list" in given
            own = sent[group.rank() : group.rank() + 1] if is_scatter else sent[: len(objects)]
            objects[: len(own)] = own
        elif any(each is None for each in objects):
            self._unreceived = self._unreceived or current_line()
        return None

    def on_store_read(self, original: Function, args: Args, kwargs: Kwargs) -> Any:
        store, keys, *_ = (*args, *kwargs.values())
        keys = [keys] if isinstance(keys, str | bytes) else keys
        if missing := [key for key in keys if not store.check([key])]:
            self._refuse_to_wait(f"another rank to set {missing[0]!r} in a store")
        return original(*args, **kwargs)

    def on_sleep(self, original: Function, args: Args, kwargs: Kwargs) -> None:
        """Refuse a loop that polls for too long, as for a file. One long sleep is no such loop."""
        line, (earlier_line, seconds) = current_line(), self._slept
        seconds = seconds if line == earlier_line else 0
        if seconds >= _MAX_SLEEP_SECONDS and self._has_joined:
            self._refuse_to_wait(f"{seconds:.0f} seconds already, it seems for another rank")
        meeting = current_meeting()
        may_come = meeting and meeting.rank and meeting.is_busy(0)
        self._slept = line, 0 if may_come else seconds + args[0]
        interrupts.check()
        interrupts.interruptible(original, *args, **kwargs)

    def _refuse_to_wait(self, what: str) -> NoReturn:
        refuse_to_wait(self.placement, what)


def _joined_meeting() -> Meeting | None:
    """Played ranks meet only on their main threads."""
    is_main = threading.current_thread() is threading.main_thread()
    return meeting if is_main and (meeting := current_meeting()) and meeting.has_joined else None


def _group_and_source(given: dict[str, Any]) -> tuple[Any, int | None]:
    """A broadcast's sender, as a rank of the world. None if torch will refuse or ignore it."""
    group = given["group"] or dist.group.WORLD
    members = dist.get_process_group_ranks(group) if dist.get_rank(group) >= 0 else []
    if given["group_src"] is None:
        return group, source if (source := given["src"] or 0) in members else None
    return group, dict(enumerate(members)).get(given["group_src"])


def _bound(function: Function, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)

"""The peers of a script's rank: processes that are played beside it, and get what it really sends.

A message summons the rank at its other end, so only one pipeline of a mesh is played. A rank that
is played for another reason summons nothing, and stands aside until a stage turns to it.
"""

from __future__ import annotations

import collections
import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from inspector import emulation
from inspector.emulation.timing.work import NcclCall
from inspector.jobs.launching import other_ranks
from inspector.jobs.launching.deadlocks import Wait
from inspector.jobs.launching.meeting import STAGE_PATIENCE_SECONDS, Meeting, current_meeting
from inspector.jobs.placement import Placement
from inspector.results.errors import InspectorError
from inspector.runtime.ranks.messages import (
    TORCH_PIPELINES,
    Message,
    Twins,
    is_in_pipeline,
    refuse_to_wait,
)
from inspector.runtime.ranks.peers import payloads
from inspector.runtime.ranks.peers.rings import Rings, Route
from inspector.torch_compat.dispatcher import unobserved
from inspector.torch_compat.source_lines import script_line

CUT = "cut"  # how a rank leaves that was only to make its first steps, and was no stage by then
_NCCL_BUFFER_BYTES = 2**22  # NCCL_BUFFSIZE. A smaller send ends without its receive
_MAX_BUFFERED = 256  # of those, so that no stage runs ahead without end
_MAX_SUMMONED_BY_SENDING = 2  # the next stage, and the last for its labels. More is a scatter
_MAX_UNANSWERED = 8  # sends on a route, after which it is no ring
_MAX_UNSENT, _MAX_UNSENT_BYTES = 4096, 2**28  # kept for ranks that may yet be summoned


class PlayedPeers:
    def __init__(
        self, placement: Placement, on_stage: Callable[[], object], stop: Callable[[], NoReturn]
    ) -> None:
        """`on_stage` is called as this rank becomes one, and `stop` if it cannot go on."""
        self._placement, self._on_stage, self._stop = placement, on_stage, stop
        self._twins = Twins(self._refuse_echo)
        self._rings = Rings()
        self._counts: collections.Counter[str] = collections.Counter()
        self._linked: set[int] = set()  # the stages with which it exchanges messages
        self._unsent: dict[tuple[Route, int], list[Path]] = {}  # with the rank that has not asked
        self._unsent_count = self._unsent_bytes = self._summoned_by_sending = 0
        self._earlier_stages = 0
        self.stage: int | None = None  # its place in the pipeline, from its first call of a model
        self.is_stage = self.is_aside = False

    @property
    def are_stages(self) -> bool:
        """Whether other ranks can be played."""
        return bool((meeting := current_meeting()) and meeting.has_joined)

    @property
    def _meeting(self) -> Meeting:
        meeting = current_meeting()
        assert meeting
        return meeting

    @property
    def has_unplayed_peers(self) -> bool:
        """Whether it has sent to a rank that is neither a stage nor its twin."""
        return any(self._unsent.values())

    @property
    def is_in_ring(self) -> bool:
        return any(self._rings.is_ring.values())

    def _refuse_echo(self, what: str) -> NoReturn:
        if not self.are_stages:
            refuse_to_wait(self._placement, what)
        raise InspectorError(
            f"{script_line()} waits for a message from its own rank or its twin in a ring, and "
            f"rank {self._placement.rank} has sent none of that shape and type. Check both."
        )

    def note_model_call(self) -> None:
        if self.stage is None:
            self.stage = self._earlier_stages

    def summon(self, ranks: Iterable[int]) -> None:
        """Have these ranks played in step with this one, from now on."""
        if not (new := {*ranks} - self._linked - {self._placement.rank}):
            return
        meeting = self._meeting
        if not (self.is_stage or meeting.is_first):
            self._stand_aside()
        other_ranks.summon(meeting, sorted(new), script_line())
        self._linked |= new
        self._unsent = {key: paths for key, paths in self._unsent.items() if key[1] not in new}
        if not self.is_stage:
            self.is_stage = True
            self._on_stage()

    def exchange(
        self, group: Any, sent: Mapping[int, Tensor], received: Mapping[int, Tensor]
    ) -> None:
        """Send to these ranks of the world and receive from those, which do the same."""
        self.summon([*sent, *received])
        sides: Any = ("send", sent), ("receive", received)
        messages = [
            Message(kind, tensor, peer, "", NcclCall(kind, 0, 2, 1), group, "exchange")
            for kind, tensors in sides
            for peer, tensor in tensors.items()
        ]
        with unobserved(), emulation.untimed(), torch.no_grad():
            for message in messages:
                self._name(message, message.peer)
                if message.kind == "send":
                    self._write(message, with_values=True)
            for message in messages[len(sent) :]:
                self._receive(message)

    def post(self, message: Message) -> None:
        if not self.are_stages or message.peer == self._placement.rank:
            message.is_between_stages = False
            self._twins.post(message)
            return
        meeting = self._meeting
        meeting.has_threads |= threading.current_thread() is not threading.main_thread()
        if message.kind == "receive" and not self._counts:
            self.stage = None  # it has only tried or traced a model so far
        if message.peer is None:
            return
        route = Route.of(message)
        if route not in self._rings.is_ring and is_in_pipeline():
            self._rings.rule_out(route)
        self._rings.note_posted(message)
        if (is_ring := self._rings.is_ring.get(route)) is not False:
            self._twins.post(message)
        if is_ring:
            message.is_between_stages = False
            return
        self._name(message, message.peer)
        if message.kind == "receive":
            meeting.write(self._path(message, "wanted"))
        elif message.peer in self._linked:
            self._write(message, with_values=True)
        else:
            self._keep(message, self._unsent.setdefault((route, message.peer), []))

    def _name(self, message: Message, peer: int | None) -> None:
        """A receive from any rank counts on the route by which its message comes."""
        route = self._route_name(message, peer)
        self._counts[route] += 1
        message.name = f"{route}.{self._counts[route]}"

    def _route_name(self, message: Message, peer: int | None) -> str:
        own = self._placement.rank
        source, target = (own, peer) if message.kind == "send" else (peer, own)
        # NCCL matches messages by their order alone.
        tag = message.tag if _is_on_gloo(message) or isinstance(message.tag, str) else 0
        return f"{message.group.group_name}.{source}.{target}.{tag}"

    def _path(self, message: Message, suffix: str = "message") -> Path:
        return self._meeting.folder / f"{message.name}.{suffix}"

    def _write(self, message: Message, with_values: bool) -> int:
        header, values = payloads.packed(message.tensor, script_line(), self.stage, with_values)
        self._meeting.write(self._path(message), header, values)
        return len(values)

    def _keep(self, message: Message, paths: list[Path]) -> None:
        """A message for a rank that may never be played. Only so much of them takes the disk."""
        if self._unsent_count < _MAX_UNSENT:
            self._unsent_bytes += self._write(message, self._unsent_bytes < _MAX_UNSENT_BYTES)
            self._unsent_count += 1
            paths.append(self._path(message))

    def wait(self, message: Message) -> None:
        if message.is_between_stages and message.peer is not None:
            route = Route.of(message)
            if is_ring := self._rings.decide(message):
                message.is_between_stages = False
                for key in [key for key in self._unsent if key[0] in (route, route.mirror)]:
                    for path in self._unsent.pop(key):
                        path.unlink(missing_ok=True)
            elif is_ring is None:
                if len(self._unsent.get((route, message.peer), ())) < _MAX_UNANSWERED:
                    return
                self._rings.rule_out(route)
        if not message.is_between_stages:
            self._twins.wait(message)
        elif message.kind == "receive":
            self._summon_for(message)
            self._receive(message)
        elif self._may_summon_by_sending(message):
            self._summon_for(message)
            self._await_receiver(message)

    def _may_summon_by_sending(self, message: Message) -> bool:
        peer = message.peer
        assert peer is not None
        if peer in self._linked:
            return True
        if peer in self._meeting.ranks:
            return self._meeting.ending_of(peer) != CUT
        self._summoned_by_sending += 1
        return self._summoned_by_sending <= _MAX_SUMMONED_BY_SENDING

    def _summon_for(self, message: Message) -> None:
        """A pipeline's own group is started at once, because each stage takes long to load."""
        if message.peer in self._linked:
            return
        group = message.group
        is_pipeline = group is not dist.group.WORLD or is_in_pipeline(TORCH_PIPELINES)
        if message.peer is None or (is_pipeline and group.size() <= other_ranks.MAX_STAGES):
            self.summon(dist.get_process_group_ranks(group))
        else:
            sent_to = [peer for route, peer in self._unsent if route not in self._rings.is_ring]
            self.summon([message.peer, *sent_to[:_MAX_SUMMONED_BY_SENDING]])

    def _stand_aside(self) -> None:
        meeting = self._meeting

        def is_settled() -> bool:
            ranks = [meeting.ranks[0], *meeting.stages]
            return meeting.rank in ranks or all(map(meeting.has_left, ranks))

        self.is_aside = True
        with meeting.standing_aside():
            meeting.wait(is_settled, math.inf)
        if meeting.rank not in meeting.stages:
            self._stop()
        self.is_aside = False

    def _await_receiver(self, message: Message) -> None:
        assert message.peer is not None
        path, wanted = self._path(message), self._path(message, "wanted")
        if not _is_on_gloo(message) and message.tensor.nbytes <= _NCCL_BUFFER_BYTES:
            route, _, number = message.name.rpartition(".")
            path = path.with_name(f"{route}.{int(number) - _MAX_BUFFERED}.message")
        self._block(  # the receiver removes the message before its request
            lambda: wanted.exists() or not path.exists(),
            [message.peer],
            "{} to receive its message",
        )

    def _receive(self, message: Message) -> None:
        if message.peer is None:
            self._choose_sender(message)
        assert message.peer is not None
        path, tensor = self._path(message), message.tensor
        self._block(path.exists, [message.peer], "a message from {}")
        header = payloads.header_in(path)
        fits = header.nbytes < tensor.nbytes and _is_on_gloo(message)  # it fills the start
        if header.nbytes != tensor.nbytes and not fits:
            raise InspectorError(
                f"{script_line()} on rank {self._placement.rank} receives into "
                f"{payloads.tensor_text(tensor)}, but {header.line} on rank {message.peer} has "
                f"sent {header.tensor}. Give both ends the same shape and type, and check the "
                "order of their messages."
            )
        payloads.unpack(path, tensor)
        path.unlink()
        self._path(message, "wanted").unlink(missing_ok=True)
        if header.stage is not None:
            self._earlier_stages = max(self._earlier_stages, header.stage + 1)

    def _choose_sender(self, message: Message) -> None:
        ranks = [
            r for r in dist.get_process_group_ranks(message.group) if r != self._placement.rank
        ]

        def senders() -> list[int]:
            routes = {rank: self._route_name(message, rank) for rank in ranks}
            names = {rank: f"{r}.{self._counts[r] + 1}.message" for rank, r in routes.items()}
            return [rank for rank in ranks if (self._meeting.folder / names[rank]).exists()]

        self._block(lambda: bool(senders()), ranks, "a message from {}")
        message.peer = senders()[0]
        self._name(message, message.peer)

    def _block(self, is_over: Callable[[], bool], ranks: Sequence[int], what: str) -> None:
        """Wait for any of these ranks, which `what` has a place for."""
        if is_over():
            return
        meeting = self._meeting
        whom = f"rank {ranks[0]}" if len(ranks) == 1 else "any rank"
        text = f"{script_line()} waits for {what.format(whom)}"
        while not is_over():
            present = [rank for rank in ranks if not meeting.has_left(rank)]
            if is_over():  # it may have sent as it left
                return
            if not present or meeting.has_left(meeting.rank):
                self._give_up(text, ranks)
            if not self._wait_for(is_over, Wait(present, text)):
                raise InspectorError(
                    f"{text}, and has done so for {STAGE_PATIENCE_SECONDS // 60} minutes. Find "
                    f"what holds that rank up, with --rank {present[0]}."
                )

    def _wait_for(self, is_over: Callable[[], bool], wait: Wait) -> bool:
        def has_changed() -> bool:
            return is_over() or any(map(self._meeting.has_left, wait.ranks))

        return self._meeting.wait(has_changed, STAGE_PATIENCE_SECONDS, wait)

    def _give_up(self, text: str, ranks: Sequence[int]) -> NoReturn:
        """A rank that has failed or was stopped speaks for itself, and this one only stops."""
        endings, own = {*map(self._meeting.ending_of, ranks)}, self._placement.rank
        if endings == {"finished"}:
            raise InspectorError(
                f"On rank {own}, {text}, but that has finished, so the job would hang or fail. "
                "Check that each send has its receive, and that all stages make as many steps."
            )
        if CUT in endings:
            raise InspectorError(
                f"On rank {own}, {text}, but that was only played for its first steps. Add "
                "--steps all."
            )
        if threading.current_thread() is not threading.main_thread():
            raise InspectorError(f"On rank {own}, {text}, but that has ended.")
        self._stop()


def _is_on_gloo(message: Message) -> bool:
    return message.tensor.device.type == "cpu" or dist.get_backend(message.group) == "gloo"

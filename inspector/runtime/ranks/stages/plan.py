"""Which blocks each rank of a target's pipeline gets."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from inspector.jobs.layout import in_flight, stages_on
from inspector.results.errors import InspectorError
from inspector.results.rank_tables import runs_of
from inspector.runtime.ranks.stages.probing import ForwardMap
from inspector.simulation.stage_cuts import even_cuts


class StagePlan(NamedTuple):
    schedule: str
    micro_batches: int
    pp: int
    place: int  # this rank's, in the pipeline
    cuts: list[int]  # the first block of each stage, and then the number of blocks
    has_equal_blocks: bool

    @property
    def own_stages(self) -> list[int]:
        return stages_on(self.place, self.pp, self.schedule)

    @property
    def micro_batches_in_flight(self) -> int:
        return in_flight(self.place, self.pp, self.schedule, self.micro_batches)

    @property
    def blocks_text(self) -> str:
        return runs_of(itertools.chain(*self.spans_on(self.place)))

    def spans_on(self, place: int) -> list[range]:
        stages = stages_on(place, self.pp, self.schedule)
        return [range(self.cuts[stage], self.cuts[stage + 1]) for stage in stages]

    def outdone(self) -> list[int]:
        """The places that need no more than an earlier one, which has as many equal blocks and
        holds as many micro-batches."""
        middle = range(1, self.pp - 1) if self.has_equal_blocks else ()
        sizes = {place: [*map(len, self.spans_on(place))] for place in middle}
        pairs = itertools.combinations(middle, 2)
        return sorted({b for a, b in pairs if all(map(int.__ge__, sizes[a], sizes[b]))})


def plan_stages(
    forward: ForwardMap, schedule: str, micro_batches: int, pp: int, place: int
) -> StagePlan:
    places = {stage: each for each in range(pp) for stage in stages_on(each, pp, schedule)}
    blocks, count = len(forward.blocks), len(places)
    if blocks < count:
        each = f", {count // pp} for each rank under --schedule {schedule}" if count > pp else ""
        most = blocks * pp // count
        remedy = f"Give pp={most} or less." if most > 1 else "Leave pp out."
        raise InspectorError(
            f"pp={pp} cannot divide the model's {blocks} layers: it makes {count} stages{each}, "
            f"and a stage needs a repeated block of its own. {remedy}"
        )
    held = [in_flight(places[stage], pp, schedule, micro_batches) for stage in range(count)]
    if not (cuts := even_cuts(forward.pieces, held, forward.crossed)):
        raise InspectorError(
            f"The model cannot be cut into {count} stages, because more than one block's output "
            "passes between its blocks, as with skip connections or an encoder's output. Leave pp "
            "out, or cut it in a script and use `inspector watch`."
        )
    return StagePlan(schedule, micro_batches, pp, place, cuts, len(set(forward.kinds)) == 1)

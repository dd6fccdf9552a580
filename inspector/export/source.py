"""A profile that has every figure a planner needs."""

from __future__ import annotations

from collections.abc import Iterable

from inspector.loading import ProfileOrPath, load_profile
from inspector.results.errors import InspectorError
from inspector.results.result import document_of
from inspector.results.schema import ValueRecord
from inspector.simulation.step import Simulation


class Source(Simulation):
    def __init__(self, profile: ProfileOrPath) -> None:
        super().__init__(document_of(load_profile(profile)))
        self._refuse_gaps()
        self.kept = {number for index in range(len(self.nodes)) for number in self.kept_by(index)}
        self.held = {
            n
            for made in self.made
            for n in made
            if n in self.kept or self.dropped[n] >= self.forward_end
        }
        values = (value for node in self.nodes for value in (*node["operands"], *node["outputs"]))
        self._visible = set(storages_of(values))

    def kept_by(self, index: int) -> list[int]:
        """What a node still keeps at the end of forward, which a dead branch does not."""
        return list(dict.fromkeys(n for n, end, _ in self.keeps[index] if end >= self.forward_end))

    def phantoms_of(self, index: int) -> list[int]:
        """What a node makes for its own backward, and the model never sees."""
        return [n for n in self.kept_by(index) if n in self.made[index] and n not in self._visible]

    def written_by(self, index: int) -> list[int]:
        operands = self.nodes[index]["operands"]
        return storages_of(operands[position] for position in self.calls[index]["written"])

    def size(self, numbers: Iterable[int]) -> int:
        return sum(self.storages[number]["bytes"] for number in numbers)

    def _refuse_gaps(self) -> None:
        if unmeasured := self.document["unmeasured"]:
            raise InspectorError(
                "This profile cannot be exported, because a planner would take its estimates for "
                f"measurements. Not measured: {unmeasured[0]} Change or remove that call, and "
                "measure again."
            )
        untimed = [row for row in self.rows if None in (row["time_fwd_ms"], row["time_bwd_ms"])]
        if len(untimed) == len(self.rows):
            raise InspectorError(
                "This profile has no times, and a planner weighs time against memory. Measure "
                "again without --no-timing or timing=False."
            )
        for row in self.rows:
            for column in ("time_fwd_ms", "time_bwd_ms", "overhead_fwd", "overhead_bwd"):
                if row.get(column) is None:
                    raise InspectorError(
                        f"This profile has no {column} for {row['node']} ({row['source']}), and a "
                        "planner needs every figure. Change or remove that call, and measure again."
                    )


def storages_of(values: Iterable[ValueRecord]) -> list[int]:
    return list(dict.fromkeys(number for numbers, _ in values for number in numbers))

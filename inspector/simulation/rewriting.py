"""A changed copy of a profile's graph, for a step that runs other code than the measured one."""

from __future__ import annotations

from inspector.results.schema import Action, GraphRecord, NodeRecord, ProfileDocument, StorageRecord
from inspector.simulation.step import Direction, Simulation


class Rewrite:
    """An edited graph whose nodes and storages keep their numbers, so checkpoints carry over."""

    def __init__(self, step: Simulation) -> None:
        self._document, graph = step.document, step.graph
        self.nodes, self.storages = list(graph["nodes"]), list(graph["storages"])
        self.keeps = list(graph["keeps"])
        self._graph: GraphRecord = {
            **graph,
            "nodes": self.nodes,
            "storages": self.storages,
            "keeps": self.keeps,
        }
        self._own: set[int] = set()

    @property
    def document(self) -> ProfileDocument:
        """The profile with the edited graph, and its totals as they were."""
        return {**self._document, "graph": self._graph}

    def stages(self, index: int, direction: Direction) -> list[list[Action]]:
        """A node's stages, as a list to change in place."""
        if index not in self._own:
            old = self.nodes[index]
            forward, backward = list(map(list, old["forward"])), list(map(list, old["backward"]))
            new: NodeRecord = {**old, "forward": forward, "backward": backward}
            self.nodes[index] = new
            self._own.add(index)
        return self.nodes[index][direction]

    def remove(self, number: int) -> None:
        self.storages[number] = {**self.storages[number], "bytes": 0}

    def add(self, index: int, nbytes: int) -> int:
        """A temporary of a node, which the caller must allocate."""
        self.storages.append(
            StorageRecord(
                kind="temporary", name=None, shape=(nbytes,), dtype="uint8", bytes=nbytes,
                trained=False, maker=index,
            )
        )  # fmt: skip
        return len(self.storages) - 1

    def scratch(self, index: int, sizes: list[int]) -> list[Action]:
        """A stage in which tensors of these sizes are alive at once."""
        numbers = [self.add(index, nbytes) for nbytes in sizes if nbytes]
        stage: list[Action] = [("allocate", number) for number in numbers]
        return stage + [("drop", number) for number in numbers]


def accumulating(document: ProfileDocument) -> ProfileDocument:
    """A later micro-batch, in which a finished gradient is added to `.grad` and then freed."""
    step = Simulation(document)
    rewrite, last_use = Rewrite(step), {}
    for index in step.graph["backward_order"]:
        weights = (step.storages[number] for number in step.used[index])
        last_use.update({each["name"]: index for each in weights if each["trained"]})
    for number, born in step.born.items():
        storage = step.storages[number]
        is_final = storage["kind"] == "gradient" and step.dropped[number] == step.end
        if (
            is_final
            and storage["name"]
            and storage["name"] in last_use
            and born >= step.forward_end
        ):
            index = max(
                last_use[storage["name"]],
                storage["maker"] or 0,
                key=step.backward_starts.__getitem__,
            )
            rewrite.stages(index, "backward")[-1].append(("drop", number))
    return rewrite.document

"""Forward and backward as one graph of computations, and the data that passes between them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Literal

from typing_extensions import TypedDict

from inspector.export.source import Source, storages_of
from inspector.loading import ProfileOrPath
from inspector.results.schema import Shape, TensorRecord
from inspector.results.sizes import element_bytes

FORMAT = "inspector-graph"
VERSION = 1

Phase = Literal["forward", "loss", "backward"]


class Compute(TypedDict):
    id: int
    name: str
    phase: Phase
    node: int | None  # its row in the nodes table, which is also its forward's id
    op: str
    module: str
    source: str
    time_ms: float
    overhead_bytes: int
    output_bytes: int
    deps: list[int]  # computations; the lists below name data
    inputs: list[int]
    outputs: list[int]
    used_by_backward: list[int]
    phantoms: list[int]
    has_effect: bool


class Data(TypedDict):
    id: int
    kind: str
    name: str | None
    bytes: int
    shape: Shape | None
    maker: int | None
    users: list[int]
    replaces: int | None
    held: bool


class GraphExport(TypedDict):
    format: str
    version: int
    model: str
    held_bytes: int
    peak_bytes: int
    resident_bytes: int
    parameter_bytes: int
    loss: int
    compute: list[Compute]
    data: list[Data]


def graph(profile: ProfileOrPath) -> GraphExport:
    """The step's dependency graph, in an order in which it can run."""
    source = Source(profile)
    flow, document = Dataflow(source), source.document
    return GraphExport(
        format=FORMAT,
        version=VERSION,
        model=document["model"],
        held_bytes=document["held_bytes"],
        peak_bytes=document["peak_bytes"],
        resident_bytes=document["resident_bytes"],
        parameter_bytes=sum(s["bytes"] for s in source.storages if s["kind"] == "parameter"),
        loss=len(source.nodes),
        compute=flow.compute,
        data=flow.data,
    )


class Dataflow:
    """The graph. A write in place or a sum of gradients makes new data, so each has one maker."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.compute: list[Compute] = []
        self.data: list[Data] = []
        self.contents: dict[int, Data] = {}  # by storage, the latest
        self._gradients: dict[int, Data] = {}  # by slot, the sum so far
        self._slots: dict[int, tuple[int, int, Shape]] = {}  # its node, bytes and shape
        self._viewers: dict[object, int] = {}
        self._writers: dict[int, int] = {}  # of resident storages
        self._reached = set(source.graph["backward_order"])
        for index in range(len(source.nodes)):
            self._forward(index)
        for number in source.held:
            self.contents[number]["held"] = True
        self._loss()
        for index in source.graph["backward_order"]:
            self._backward(index)

    def _forward(self, index: int) -> None:
        source, step = self._source, self._begin("forward", index)
        node, call = source.nodes[index], source.calls[index]
        made, kept = source.made[index], source.kept_by(index)
        operands = [number for number in storages_of(node["operands"]) if number not in made]
        self._read(step, map(self._content, operands))
        step["used_by_backward"] = [self.contents[n]["id"] for n in operands if n in kept]
        earlier = [self._writers.get(number) for number in operands]
        for (numbers, slot), tensor in zip(node["operands"], call["operands"], strict=True):
            if slot in self._slots:
                earlier.append(self._slots[slot][0])
            else:
                earlier.append(self._viewers.get(_view_key(numbers, tensor)))
        step["deps"] = sorted({*step["deps"], *(i for i in earlier if i is not None)})

        written = [number for number in source.written_by(index) if number not in made]
        for number in (*made, *written):
            storage = source.storages[number]
            if storage["maker"] is None:
                self._writers[number], step["has_effect"] = index, True
                continue
            is_phantom = number in source.phantoms_of(index)
            kind = "phantom" if is_phantom else "activation"
            old = self.contents.get(number)
            new = self._add(step, kind, storage["bytes"], storage["shape"], old=old)
            self.contents[number] = new
            if is_phantom:
                step["phantoms"].append(new["id"])
        given = set(map(_view_key, (v[0] for v in node["operands"]), call["operands"]))
        for (numbers, slot), tensor in zip(node["outputs"], call["outputs"], strict=True):
            if slot is not None:
                self._slots[slot] = (index, self._gradient_bytes(numbers, tensor), tensor["shape"])
            elif not set(numbers) & set(made) and _view_key(numbers, tensor) not in given:
                self._viewers[_view_key(numbers, tensor)] = index

    def _loss(self) -> None:
        step, (numbers, slot) = self._begin("loss", None), self._source.graph["loss"]
        self._read(step, map(self._content, numbers))
        if slot in self._slots:
            maker, nbytes, shape = self._slots[slot]
            step["deps"] = sorted({*step["deps"], maker})
            self._gradients[slot] = self._add(step, "gradient", nbytes, shape)

    def _backward(self, index: int) -> None:
        source, step = self._source, self._begin("backward", index)
        node, call = source.nodes[index], source.calls[index]
        self._read(step, map(self._content, source.kept_by(index)))
        incoming = [self._gradients[s] for _, s in node["outputs"] if s in self._gradients]
        self._read(step, incoming)
        if not incoming:  # its gradient enters through a tensor that the call did not return
            step["deps"] = sorted({*step["deps"], step["id"] - 1})
        tensors = zip(node["operands"], call["operands"], strict=True)
        for slot, (numbers, tensor) in {s: (n, t) for (n, s), t in tensors}.items():
            if slot is None:
                continue
            kind, name = "gradient", None
            if slot in self._slots:
                maker, nbytes, shape = self._slots[slot]
                if maker not in self._reached:
                    continue
            else:
                nbytes, shape = self._gradient_bytes(numbers, tensor), tensor["shape"]
                if numbers and source.storages[numbers[0]]["maker"] is None:
                    kind, name = "leaf_gradient", source.storages[numbers[0]]["name"]
            old = self._gradients.get(slot)
            self._read(step, [old] if old else [])
            self._gradients[slot] = self._add(step, kind, nbytes, shape, name, old)

    def _begin(self, phase: Phase, index: int | None) -> Compute:
        step = Compute(
            id=len(self.compute),
            name="loss",
            phase=phase,
            node=index,
            op="loss",
            module="",
            source="",
            time_ms=0.0,
            overhead_bytes=0,
            output_bytes=0,
            deps=[],
            inputs=[],
            outputs=[],
            used_by_backward=[],
            phantoms=[],
            has_effect=False,
        )
        if index is not None:
            row, is_forward = self._source.rows[index], phase == "forward"
            time = row["time_fwd_ms"] if is_forward else row["time_bwd_ms"]
            overhead = row["overhead_fwd"] if is_forward else row["overhead_bwd"]
            assert time is not None and overhead is not None
            step["name"] = row["node"] if is_forward else f"{row['node']}_backward"
            step["op"], step["module"], step["source"] = row["op"], row["module"], row["source"]
            step["time_ms"], step["overhead_bytes"] = time, max(overhead, 0)
        self.compute.append(step)
        return step

    def _read(self, step: Compute, inputs: Iterable[Data]) -> None:
        deps = set(step["deps"])
        for data in inputs:
            step["inputs"].append(data["id"])
            data["users"].append(step["id"])
            if data["maker"] is not None:
                deps.add(data["maker"])
        step["deps"] = sorted(deps)

    def _content(self, number: int) -> Data:
        if number not in self.contents:
            storage = self._source.storages[number]
            # An activation that the meter did not see being made is given, as an input is.
            kind = {"attribute": "buffer", "activation": "input"}.get(storage["kind"])
            self.contents[number] = self._add(
                None, kind or storage["kind"], storage["bytes"], storage["shape"], storage["name"]
            )
        return self.contents[number]

    def _add(
        self,
        step: Compute | None,
        kind: str,
        nbytes: int,
        shape: Shape | None,
        name: str | None = None,
        old: Data | None = None,
    ) -> Data:
        data = Data(
            id=len(self.data),
            kind=kind,
            name=name,
            bytes=nbytes,
            shape=shape,
            maker=step["id"] if step else None,
            users=[],
            replaces=old["id"] if old else None,
            held=False,
        )
        self.data.append(data)
        if step:
            step["outputs"].append(data["id"])
            step["output_bytes"] += nbytes
        return data

    def _gradient_bytes(self, numbers: tuple[int, ...], tensor: TensorRecord) -> int:
        if tensor["stride"] is None:
            return self._source.size(numbers)
        return math.prod(tensor["shape"]) * element_bytes(tensor["dtype"])


def _view_key(numbers: tuple[int, ...], tensor: TensorRecord) -> object:
    """What tells one view of a storage from another, where they have no gradient slot."""
    return numbers, tensor["shape"], tensor["stride"], tensor["dtype"]

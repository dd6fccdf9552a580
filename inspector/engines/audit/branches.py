"""The nodes whose results never reach the loss, in the branches that they form."""

from __future__ import annotations

import collections

from inspector.results.graph import Graph


def dead_branches(graph: Graph) -> dict[int, int]:
    """For each node that never reaches the loss, a number that its whole branch shares."""
    slots = [{o.slot for o in node.outputs if o.slot is not None} for node in graph.nodes]
    for number, slot in enumerate(graph.slots):
        if slot.inside is not None:
            slots[slot.inside].add(number)

    reached, dead = {graph.loss.slot}, []
    for index in reversed(range(len(graph.nodes))):
        node = graph.nodes[index]
        # A backward inside forward needs the graph behind it, wherever its own result goes.
        if slots[index] & reached or graph.op_of(index) == "autograd_grad":
            reached.update(value.slot for value in node.operands)
        elif slots[index]:
            dead.append(index)

    makers = {slot: index for index in dead for slot in slots[index]}
    neighbours = collections.defaultdict(list)
    for index in dead:
        for value in graph.nodes[index].operands:
            if value.slot is not None and value.slot in makers:
                neighbours[index].append(makers[value.slot])
                neighbours[makers[value.slot]].append(index)
    branches: dict[int, int] = {}
    for last in dead:
        pending = [last]
        while pending:
            if (index := pending.pop()) not in branches:
                branches[index] = last
                pending += neighbours[index]
    return branches

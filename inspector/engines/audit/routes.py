"""The ways that gradients take. Equal values can differ in that, as after a gradient reversal."""

from __future__ import annotations

from collections.abc import Hashable

from inspector.results.graph import Graph


class GradientRoutes:
    """Numbers the gradients' routes. Equal calls on equal routes share one, as do views."""

    def __init__(self, graph: Graph) -> None:
        self._routes: dict[int, int] = {}  # by slot: the first slot with the same route
        first: dict[Hashable, int] = {}
        for node in graph.nodes:
            call = graph.calls[node.call]
            routes = tuple(self.of(value.slot) for value in node.operands)
            wanted = [route for route in routes if route is not None]
            only_views = call.target.form != "object" and not any(o.written for o in call.operands)
            for position, (output, value) in enumerate(
                zip(call.outputs, node.outputs, strict=True)
            ):
                if value.slot is None:
                    continue
                if only_views and not output.is_new and len(wanted) == 1:
                    self._routes[value.slot] = wanted[0]
                else:
                    key = node.call, position, routes
                    self._routes[value.slot] = first.setdefault(key, value.slot)

    def of(self, slot: int | None) -> int | None:
        return None if slot is None else self._routes.get(slot, slot)

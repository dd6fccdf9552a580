"""A saved profile in the forms that checkpointing planners read, and a run for torch's viewer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from inspector.export.chain import rotor, rotor_text, stages
from inspector.export.dataflow import graph
from inspector.export.items import knapsack
from inspector.export.remat import twremat
from inspector.export.torch_snapshot import snapshot

__all__ = ["graph", "knapsack", "rotor", "rotor_text", "snapshot", "stages", "twremat"]


class Format(NamedTuple):
    function: Callable[..., Any]  # it returns text, or data that the command writes as JSON
    takes_budget: bool = False  # as its second argument
    has_stages: bool = False  # the command then lists them
    is_of_run: bool = False  # it takes a run, and the command pickles the result


FORMATS = {
    "rotor": Format(rotor, has_stages=True),
    "rotor-text": Format(rotor_text, has_stages=True),
    "graph": Format(graph),
    "twremat": Format(twremat, takes_budget=True),
    "knapsack": Format(knapsack),
    "snapshot": Format(snapshot, is_of_run=True),
}

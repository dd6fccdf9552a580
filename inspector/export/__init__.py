"""A saved profile in the forms that checkpointing planners read."""

from inspector.export.chain import rotor, rotor_text, stages
from inspector.export.dataflow import graph
from inspector.export.items import knapsack
from inspector.export.remat import twremat

__all__ = ["graph", "knapsack", "rotor", "rotor_text", "stages", "twremat"]

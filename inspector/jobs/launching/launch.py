"""How to start any rank of a job, as plain data, so that one rank can start another later."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from inspector.jobs.launching.following import playing_variables
from inspector.jobs.placement import Placement

# These stand for a rank's own numbers. No real word or variable can have a NUL.
RANK, LOCAL_RANK, NODE = "\0rank\0", "\0local rank\0", "\0node\0"


class Launch(NamedTuple):
    words: Sequence[str]
    variables: Mapping[str, str]
    folder: str

    @classmethod
    def here(cls, words: Sequence[str], variables: Mapping[str, str]) -> Launch:
        """In this process's folder, and with its variables besides these."""
        return cls(words, {**os.environ, **variables}, os.getcwd())

    def of(self, placement: Placement) -> tuple[list[str], dict[str, str]]:
        """That rank's words and variables."""
        rank, _, per_node = placement
        numbers = {RANK: rank, LOCAL_RANK: placement.local_rank, NODE: rank // per_node}

        def filled(text: str) -> str:
            for placeholder, number in numbers.items():
                text = text.replace(placeholder, str(number))
            return text

        variables = {name: filled(text) for name, text in self.variables.items()}
        return list(map(filled, self.words)), variables | playing_variables(placement)


def torchrun_variables(placement: Placement) -> dict[str, str]:
    own = {"RANK": RANK, "ROLE_RANK": RANK, "LOCAL_RANK": LOCAL_RANK, "GROUP_RANK": NODE}
    return placement.variables() | own

"""What is sent to a job's process, what that process does, and what comes back."""

from __future__ import annotations

import dataclasses
import os
import pkgutil
import random
import sys
import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple

from inspector.jobs import importing
from inspector.jobs.job import Job
from inspector.jobs.preloading import ImportLog
from inspector.results.errors import InspectorError, describe


class Limits(NamedTuple):
    seconds: float | None = None
    host_bytes: int | None = None


@dataclasses.dataclass(frozen=True)
class Task:
    """A call of `function(job, *arguments)`. Its arguments and its value are pickled."""

    function: str  # as "package.module:function", so that the caller need not import torch
    job: Job
    arguments: tuple[Any, ...] = ()
    directory: str | None = dataclasses.field(default_factory=os.getcwd)  # None for an empty one
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)
    limits: Limits = dataclasses.field(default_factory=Limits)
    uses_terminal: bool = False  # the caller's stdin, stdout and stderr. Else its output is kept
    neighbours: int = 1  # how many tasks share the machine's threads
    turn_file: str | None = None  # a lock that they hold in turn, while a user's factory runs


@dataclasses.dataclass
class Outcome:
    status: str  # ok, oom, timeout or error
    error: str | None = None
    value: Any = None
    seconds: float | None = None
    output: bytes = b""  # the end of what it printed
    host_bytes: int = 0  # the most that its process had
    imported: tuple[str, ...] = ()  # modules that later tasks could have found imported

    def result(self) -> Any:
        """The function's value, or its failure as an `InspectorError`."""
        if self.error is not None:
            raise InspectorError(self.error)
        return self.value


class RanOutError(InspectorError):
    """A task's function raises this to give its outcome the status `oom`."""


def perform(task: Task, scratch: str) -> Outcome:
    """Do the task in this process, which is its own. Whatever it raises is in the outcome."""
    os.environ.update(task.variables)
    sys.meta_path.insert(0, imports := ImportLog())
    importing.turn_file = task.turn_file
    try:
        os.chdir(task.directory or scratch)
        del sys.argv[1:]  # a user's code that parses the command line must not find ours
        function = pkgutil.resolve_name(task.function)
        _seed_and_share_threads(task.neighbours)
        outcome = Outcome("ok", value=function(task.job, *task.arguments))
    except BaseException as error:
        if not (task.uses_terminal and isinstance(error, InspectorError | SystemExit)):
            traceback.print_exc()
        outcome = Outcome("oom" if isinstance(error, RanOutError) else "error", _cause(error))
    outcome.imported = imports.preloadable()
    return outcome


def _seed_and_share_threads(neighbours: int) -> None:
    import numpy as np
    import torch

    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    torch.set_num_threads(max(torch.get_num_threads() // neighbours, 1))


def _cause(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return str(importing.exit_error("Your code", error))
    return str(error) if isinstance(error, InspectorError) else f"The job raised {describe(error)}."

"""Running tasks on a Dask cluster."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from inspector.jobs.runner import UnwantedError, run_task
from inspector.jobs.tasks import Outcome, Task
from inspector.results.errors import InspectorError, describe
from inspector.studies.sweep.machine import perform
from inspector.studies.sweep.tasks import PointOutcome, PointTask

try:
    import distributed
except ImportError as error:
    raise InspectorError(
        f"--dask needs distributed ({describe(error)}). Install it with: pip install distributed"
    ) from error

_CONNECT_SECONDS = 5
# Enough for an adaptive cluster to grow, and few enough that their files do not fill the scheduler.
_MAX_SUBMITTED = 512
# The scheduler gives up on a task that has lost a few workers, as a queue's time limit can cause.
_MAX_SUBMISSIONS = 3
_ALL_LOST = (
    "Every worker that ran it was lost. Give the workers more memory or time, or set --memory and "
    "--timeout below theirs."
)


@contextlib.contextmanager
def connected(address: str, say: Callable[[str], None]) -> Iterator[Any]:
    """Connect to a scheduler, and give a function like `run_here`."""
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except Exception as error:
        raise InspectorError(
            f"Cannot reach a Dask scheduler at {address} ({describe(error)}). Give the address "
            "that `dask scheduler` prints, such as tcp://10.0.0.5:8786."
        ) from error
    with contextlib.ExitStack() as stack:
        # Dask logs tracebacks when it loses its scheduler, which our error says in a line.
        stack.callback(logging.disable, logging.NOTSET)
        logging.disable(logging.ERROR)
        stack.enter_context(client)
        if not client.nthreads():
            say(f"{address} has no workers yet. The sweep starts when one joins.")
        yield functools.partial(_run_on, client)


def _run_on(
    client: Any, tasks: Sequence[PointTask]
) -> Generator[tuple[int, PointOutcome], None, None]:
    waiting = collections.deque(range(len(tasks)))
    submissions: collections.Counter[int] = collections.Counter()
    indices: dict[Any, int] = {}
    finished = distributed.as_completed(loop=client.loop)
    try:
        while waiting or indices:
            while waiting and len(indices) < _MAX_SUBMITTED:
                index = waiting.popleft()
                future = client.submit(_inspector_point, tasks[index], pure=False)
                indices[future] = index
                submissions[index] += 1
                finished.add(future)
            index = indices.pop(future := next(finished))
            try:
                yield index, future.result()
            except (distributed.KilledWorker, UnwantedError):
                if submissions[index] < _MAX_SUBMISSIONS:
                    waiting.append(index)
                else:
                    yield index, PointOutcome("error", _ALL_LOST)
    except InspectorError:
        raise
    except Exception as error:
        raise InspectorError(
            f"The Dask cluster failed ({describe(error)}). Check that the scheduler is running, "
            "and that it and the workers have this release of Inspector. Then run the same "
            "command again."
        ) from error


def _inspector_point(point: PointTask) -> PointOutcome:
    """Run a point on a worker, whose dashboard shows this name."""
    worker = distributed.get_worker()
    state = worker.state.tasks[worker.get_current_task()]

    def unwanted() -> bool:
        """Whether the client has gone. Dask cannot stop a running task, and only marks it."""
        return state.state == "cancelled" or worker.status.name in ("closing", "closed")

    def run(task: Task) -> Outcome:
        return run_task(dataclasses.replace(task, neighbours=worker.state.nthreads), unwanted)

    outcome = perform(dataclasses.replace(point, is_remote=True), run, unwanted)
    outcome.host = f"{outcome.host} ({worker.address})"
    return outcome

"""A sweep from its file to its last row: check, skip what is done, run the rest."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from inspector.results.errors import InspectorError, suggestion
from inspector.results.progress import Counting, Progress
from inspector.results.sweep_table import Point, Row, profile_folder, profile_path
from inspector.studies.sweep.grid import Grid, read_grid
from inspector.studies.sweep.machine import run_here
from inspector.studies.sweep.node_file import check_node_file, write_node_file
from inspector.studies.sweep.row_file import RowFile, locked
from inspector.studies.sweep.sources import TargetSource, find_source
from inspector.studies.sweep.tasks import PointOptions, PointOutcome, PointTask
from inspector.studies.sweep.training_keys import TRAINING_KEYS, job_field, training_keys

RunPoints = Callable[[Sequence[PointTask]], Generator[tuple[int, PointOutcome], None, None]]
Say = Callable[[str], None]
_FLAGS = ("device", "gpu", "meter", "meta", "timeout", "memory", "jobs")
_SWEEPING = Counting("Sweeping", "points", estimates_time=True)


@dataclass(frozen=True)
class Sweep:
    file: Path
    out: Path
    options: PointOptions
    jobs: int | None = None
    dask: str | None = None
    nodes: Path | None = None
    retry: bool = False


def run_sweep(sweep: Sweep, progress: Progress, say: Say) -> tuple[collections.Counter[str], int]:
    """The grid's rows by status, and how many of them were there already."""
    grid = read_grid(sweep.file)
    sources = {target: find_source(target, sweep.file.absolute().parent) for target in grid.targets}
    RowFile(sweep.out, grid.axes)  # refuses another's file before torch is imported
    with contextlib.ExitStack() as stack:
        # A new sweep makes its folder only once nothing has been refused.
        if is_locked := profile_folder(sweep.out).exists():
            stack.enter_context(locked(sweep.out))
        run: RunPoints = functools.partial(run_here, jobs=1)
        if sweep.dask:
            from inspector.studies.sweep.cluster import connected

            run = stack.enter_context(connected(sweep.dask, say))
        checks = _check(grid, sources, sweep.options, run)
        training = _training(sweep, grid, checks)
        points = _points(grid, checks, training, say)
        if not is_locked:
            stack.enter_context(locked(sweep.out))
        row_file = RowFile(sweep.out, grid.axes, say)
        for outcome in checks.values():
            row_file.admit(outcome)
        _open(sweep, grid, points, row_file)
        if sweep.nodes:
            stack.callback(write_node_file, sweep.nodes, row_file, grid.axes, say)
        stack.callback(row_file.restore)  # however the sweep ends
        todo = [point for point in points if point.id not in row_file.rows]
        if not sweep.dask:
            run = functools.partial(run_here, jobs=_jobs(sweep, checks, say))
        earlier = len(points) - len(todo)
        progress(_SWEEPING, earlier, len(points))
        tasks = [_task(p, sources[p.target], sweep.options, training) for p in todo]
        finished = stack.enter_context(contextlib.closing(run(tasks)))
        for done, (index, outcome) in enumerate(finished, earlier + 1):
            point = todo[index]
            row = row_file.add(point, outcome, sources[point.target].digest)
            if outcome.error:
                say(f"{point}: {outcome.status}: {row['error']}")
            progress(_SWEEPING, done, len(points))
    _mention_differences(row_file, points, sources, say)
    statuses = collections.Counter(row_file.rows[point.id]["status"] for point in points)
    return statuses, earlier


def _check(
    grid: Grid, sources: Mapping[str, TargetSource], options: PointOptions, run: RunPoints
) -> dict[str, PointOutcome]:
    tasks = [PointTask("check", source, grid.axes, options) for source in sources.values()]
    with contextlib.closing(run(tasks)) as finished:
        outcomes = dict(finished)
    return {target: outcomes[index] for index, target in enumerate(sources)}


def _training(sweep: Sweep, grid: Grid, checks: Mapping[str, PointOutcome]) -> list[str]:
    answers = [check.value for check in checks.values() if check.value]
    keys = training_keys(grid, {key for each in answers for key in each.taken}) if answers else []
    if keys and (sweep.nodes or sweep.options.job.meta):
        raise InspectorError(
            f"With {keys[0]} in the grid, each point is a real step, which needs its weights and "
            f"has no nodes. Leave {'--nodes' if sweep.nodes else '--meta'} out."
        )
    return keys


def _task(
    point: Point, source: TargetSource, options: PointOptions, training: list[str]
) -> PointTask:
    values = dict(point.values)
    fields = {key: job_field(key, values.pop(key)) for key in training}
    return PointTask("measure", source, values, options, fields)


def _points(
    grid: Grid, checks: Mapping[str, PointOutcome], training: list[str], say: Say
) -> list[Point]:
    """The grid's points. A target that could not be checked gets every key, and fails later."""
    answers = {target: check.value for target, check in checks.items() if check.value}
    taken = {
        t: [*answers[t].taken, *training] if t in answers else list(grid.axes) for t in grid.targets
    }
    known = {name for keys in answers.values() for name in (*keys.known, *TRAINING_KEYS)}
    for key in grid.axes:
        if not any(key in keys for keys in taken.values()):
            hint = f" It is an option of the command: --{key}." if key in _FLAGS else ""
            raise InspectorError(
                f"No target takes the grid key {key!r}.{hint or suggestion(key.lower(), known)} A "
                "key is dtype, autocast, optimizer, ranks, shard, a keyword of a factory, or a "
                "field of a configuration."
            )
    for target, keys in answers.items():
        if keys.fault:
            raise InspectorError(f"The grid does not suit {target}: {keys.fault}")
    for target in answers:
        if others := ", ".join(key for key in grid.axes if key not in taken[target]):
            say(f"note: {target} runs without the keys that it does not take: {others}.")
    return [point for target, keys in taken.items() for point in grid.points(target, keys)]


def _open(sweep: Sweep, grid: Grid, points: list[Point], row_file: RowFile) -> None:
    # A target that could not be imported left rows that have every key.
    ids = {p.id for target in grid.targets for p in grid.points(target, grid.axes)}
    ids |= {point.id for point in points}

    def lacks_nodes(row: Row) -> bool:
        is_wanted = sweep.nodes is not None and row["status"] == "ok"
        return is_wanted and not profile_path(sweep.out, row["point"]).is_file()

    def is_retried(row: Row) -> bool:
        return sweep.retry and row["point"] in ids and (row["status"] != "ok" or lacks_nodes(row))

    if sweep.nodes:
        check_node_file(sweep.nodes, row_file)
    if any(lacks_nodes(row) and not is_retried(row) for row in row_file.rows.values()):
        raise InspectorError(
            f"--nodes needs each row's profile, and {profile_folder(sweep.out)} lacks some. Put "
            "them back, or measure their points again with --retry."
        )
    row_file.open(drop=is_retried)


def _jobs(sweep: Sweep, checks: Mapping[str, PointOutcome], say: Say) -> int | None:
    gpus = next(iter(checks.values())).gpus
    if 0 < gpus < (sweep.jobs or 1):
        remedy = "" if sweep.options.job.device else " For models on the CPU, give --device cpu."
        say(f"note: each point gets a GPU to itself, so --jobs is {gpus}.{remedy}")
        return gpus
    return sweep.jobs


def _mention_differences(
    row_file: RowFile, points: list[Point], sources: Mapping[str, TargetSource], say: Say
) -> None:
    """Notes rows outside the grid, or from other threads or files. Users cause these on purpose."""
    if others := len(row_file.rows) - len(points):
        say(f"note: {row_file.path} keeps its rows from outside this grid ({others:,}).")
    rows = [(point.target, row_file.rows[point.id]) for point in points]
    done = [(target, row) for target, row in rows if row["status"] == "ok"]
    if len({row["threads"] for _, row in done}) > 1:
        say(
            "note: the rows differ in their column threads, which changes times and can change "
            "CPU kernels' workspaces."
        )
    for target in sorted({t for t, row in done if row["source_hash"] != (sources[t].digest or "")}):
        say(
            f"note: the files of {target} have changed since some of its rows were measured. The "
            "column source_hash tells them apart; delete a row to have it measured again."
        )

"""`inspector track`."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from inspector.cli import options
from inspector.cli.output import printing, progress
from inspector.cli.ranks import (
    Rank,
    Ranks,
    Shard,
    ShardSettings,
    check_shard,
    played_placement,
    run_to_show,
    write_run,
)
from inspector.cli.report import write_page
from inspector.results.errors import InspectorError
from inspector.runtime.ranks.placement import launched

if TYPE_CHECKING:
    from inspector.results.profile import Profile
    from inspector.runtime.workloads.step import Step


@options.with_target_options
def track(
    target: options.Target,
    flags: options.TargetOptions,
    optimizer: options.Optimizer = "adamw",
    optimizer_settings: options.OptimizerSettings = None,
    warmup: Annotated[
        int,
        typer.Option(
            min=0,
            max=100,
            metavar="N",
            help="Steps to run first. With 0, the tracked step makes the optimizer's state.",
        ),
    ] = 1,
    accumulate: options.Accumulate = 1,
    ranks: Ranks = None,
    rank: Rank = None,
    shard: Shard = None,
    shard_settings: ShardSettings = None,
    out: Annotated[
        Path | None, options.out_folder("Write at_peak.csv, timeline.csv, tensors.csv, run.json.")
    ] = None,
    html: options.Html = None,
    as_json: options.Json = False,
) -> None:
    """Measure a real step of a model, optimizer included."""
    optimizer_keywords = options.parse_settings(optimizer_settings, "--optimizer-set")
    shard_keywords = options.parse_settings(shard_settings, "--shard-set")
    options.check_report(html)
    launcher = launched()
    played = played_placement(ranks, rank, flags.gpu, gpu_count=1)
    check_shard(shard, shard_keywords, played or launcher)
    flags.start_emulation(plays_ranks=played is not None)
    with printing(as_json) as printer:
        with progress("Building the model") as report, contextlib.ExitStack() as stack:
            from inspector.engines.observe.training import Training, track_training
            from inspector.results.optimizers import find_optimizer
            from inspector.runtime.ranks.sharding import Sharding
            from inspector.runtime.ranks.targets import rank_of_target

            choice = find_optimizer(optimizer, optimizer_keywords)

            is_compiled = flags.compile
            sharding = (
                Sharding(shard.strip().lower(), shard_keywords, is_compiled) if shard else None
            )
            flags.compile = is_compiled and not sharding  # that comes after the wrapping
            if played or sharding:
                build = functools.partial(flags.build, target)
                step, notices = stack.enter_context(rank_of_target(build, played, sharding))
            else:
                step, notices = flags.build(target)[0], []
            training = Training(choice, warmup, accumulate, is_compiled)
            run, failure = track_training(step, training, notices, report)
        if run and out is not None and launcher:
            write_run(run, out, printer, launcher)
        if shown := run_to_show(run, launcher, failure is not None):
            printer.show_result(shown)
        if run and out is not None and not launcher:
            write_run(run, out, printer, launcher)
        if shown and html is not None:
            is_alone = not (failure or played or launcher)
            write_page([shown, *_inspected(step)] if is_alone else [shown], html, printer)
    if failure:
        raise failure


def _inspected(step: Step) -> list[Profile]:
    """A run does not know the snippets, nor which nodes keep a tensor."""
    from inspector.engines.inspect import inspect_step

    try:
        with progress() as report:
            return [inspect_step(step, None, "auto", False, False, report)]
    except InspectorError as error:
        typer.echo(f"note: the report has no saved tensors. {error}", err=True)
        return []

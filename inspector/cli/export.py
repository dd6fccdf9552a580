"""`inspector export`."""

from __future__ import annotations

import gzip
import pickle
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from inspector.cli import options
from inspector.cli.output import printing
from inspector.results.errors import InspectorError, listed, suggestion
from inspector.results.files import json_text, write_files
from inspector.results.ownership import check_replaceable
from inspector.results.sizes import format_size

if TYPE_CHECKING:
    from inspector.present.screen.text import Parts
    from inspector.results.profile import Profile

_FORMATS_HELP = "rotor, rotor-text, graph, twremat, knapsack, snapshot."


def export(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="PROFILE", help="A profile's JSON file or folder; for a snapshot, a run's."
        ),
    ],
    form: Annotated[str, typer.Option("--format", metavar="NAME", help=_FORMATS_HELP)],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write here, and not to stdout.")
    ] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The memory limit in a twremat file.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write the input of another planner, or of torch's viewer."""
    from inspector.export import FORMATS
    from inspector.loading import files_in, load_profile

    if form not in FORMATS:
        raise InspectorError(
            f"There is no format {form!r}.{suggestion(form, FORMATS)} Choose one of "
            f"{', '.join(FORMATS)}."
        )
    chosen = FORMATS[form]
    if budget is not None and not chosen.takes_budget:
        others = listed((name for name, each in FORMATS.items() if each.takes_budget), "or")
        raise InspectorError(
            f"The {form} format has no place for a budget; only {others} has. Leave --budget out, "
            "and give the budget to the solver."
        )
    inputs = filter(Path.exists, [source, *files_in(source)])
    if out is not None and out.exists() and any(map(out.samefile, inputs)):
        what = "run" if chosen.is_of_run else "profile"
        raise InspectorError(f"--out {out} would overwrite the {what}. Choose another path.")
    check_replaceable([out])
    function = chosen.function
    if chosen.is_of_run:
        _write_pickle(function(source), out, as_json)
        return
    profile = load_profile(source)
    data = function(profile, budget) if chosen.takes_budget else function(profile)
    text, data = (data, {"text": data}) if isinstance(data, str) else (json_text(data), data)
    if out is None and not as_json:
        typer.echo(text, nl=False)
        return
    with printing(as_json) as printer:
        printer.data.update(data)
        if out is not None:
            write_files({out: text})
            if chosen.has_stages:
                printer.show(_stages_parts(profile), {})
            printer.say(f"Wrote {out}")


def _write_pickle(data: dict[str, Any], out: Path | None, as_json: bool) -> None:
    if out is None and not as_json:
        raise InspectorError("A snapshot is not text. Name a file, as in --out snapshot.pickle.")
    with printing(as_json) as printer:
        printer.data.update(data)
        if out is not None:
            content = pickle.dumps(data, protocol=4)  # the latest that torch's viewer reads
            write_files({out: gzip.compress(content) if out.suffix == ".gz" else content})
            printer.say(f"Wrote {out}")


def _stages_parts(profile: Profile) -> Parts:
    """A table of the stages. Those that differ only in their modules' numbers share a line."""
    from inspector.export.chain import StageRow, stage_rows
    from inspector.export.source import Source
    from inspector.present.screen.text import Numeric, folded
    from inspector.results.names import pattern

    source = Source(profile)
    rows = stage_rows(source)
    groups: dict[tuple[str, str, int], list[StageRow]] = {}
    for row in rows:
        last = source.rows[row["stop"] - 1]
        groups.setdefault((pattern(last["module"]), last["op"], row["kept_bytes"]), []).append(row)
    table = []
    for (_, op, kept), group in groups.items():
        numbers = [str(row["stage"]) for row in group]
        shown = numbers if len(numbers) < 5 else [*numbers[:2], "...", numbers[-1]]
        module = folded([source.rows[row["stop"] - 1]["module"] for row in group])
        size: dict[str, str] = {Numeric("size"): format_size(kept)}
        table.append({"stages": ", ".join(shown), "ends with": op, "in": module, **size})
    return [{f"Stages: {len(rows)}, with the size that each keeps": table}]

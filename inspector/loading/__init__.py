"""Reading a saved profile, run, plan or audit, and refusing a file that is not whole."""

from __future__ import annotations

import gzip
import json
import os
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import pydantic

from inspector.loading import faults, migrations
from inspector.loading.snapshots import is_pickle, read_snapshot
from inspector.results import fit_schema, rank_tables, schema
from inspector.results.audit import findings_of
from inspector.results.errors import InspectorError, describe
from inspector.results.fit import Fit
from inspector.results.plan import Plan
from inspector.results.profile import Profile
from inspector.results.result import document_of
from inspector.results.run import Run

ProfileOrPath = Profile | str | os.PathLike[str]

FILES = ("profile.json", "run.json", "audit.json")

_REMEDY = "Restore it from a copy, or measure again."
_NO_SNAPSHOT = "Nor is it a memory snapshot, which is a pickle of protocol 2 or later."
_NOT_JSON = {
    ".csv": "Give the JSON file beside it or, for a sweep, one from its .profiles folder.",
    ".html": "A report cannot be read back. Give the JSON file of `--out`.",
    **dict.fromkeys((".pickle", ".pkl"), _NO_SNAPSHOT),
}
# Each format's latest version, its schema, and what makes a result of it.
_FORMATS: dict[str, tuple[int, type, Callable[[Any], Any]]] = {
    schema.FORMAT: (schema.VERSION, schema.ProfileDocument, Profile),
    schema.RUN_FORMAT: (schema.RUN_VERSION, schema.RunDocument, Run),
    schema.PLAN_FORMAT: (schema.PLAN_VERSION, schema.PlanDocument, Plan),
    schema.AUDIT_FORMAT: (schema.AUDIT_VERSION, schema.AuditDocument, findings_of),
    fit_schema.FIT_FORMAT: (fit_schema.FIT_VERSION, fit_schema.FitDocument, Fit),
}


def load(path: str | os.PathLike[str]) -> Any:
    """Read the `Profile`, `Run`, `Plan` or audit's findings that `save` or a command wrote.

    Of a folder, it reads profile.json, or else run.json or audit.json. Of a folder with a file for
    each rank, it gives the worst rank's `Run`. One of torch's memory snapshots is read as a `Run`.
    """
    if Path(path).is_dir():
        first = next(iter(files_in(Path(path))), Path(path, FILES[0]))
        if first.is_dir():
            return _worst_of(_rank_files(first))
        path = first
    if is_pickle(Path(path)):
        return Run(read_snapshot(Path(path)))
    document = _read(path)
    migrations.complete(document)
    if fault := faults.first_fault(document):
        raise InspectorError(f"{path} is damaged: {fault}. {_REMEDY}")
    *_, make = _FORMATS[document["format"]]
    return make(document)


def load_profile(source: Any) -> Profile:
    """The profile that is given, or the one at the path that is given."""
    return _load_as(source, Profile, "A profile", "inspect")


def load_profile_or_run(source: Any) -> Profile | Run:
    return _load_as(source, Profile | Run, "A profile or a run", "inspect or inspector.track")


def _load_as(source: Any, wanted: Any, name: str, function: str) -> Any:
    is_path = isinstance(source, str | os.PathLike)
    found = load(source) if is_path else source
    if not isinstance(found, wanted):
        kind = "table" if isinstance(found, pd.DataFrame) else type(found).__name__
        where = f", as in {source}" if is_path else ""
        raise InspectorError(
            f"{name} is needed here, not a {kind}{where}. Give what inspector.{function} returns, "
            "or the profile.json of `inspector run --out`."
        )
    return found


def files_in(folder: Path) -> list[Path]:
    """The results in a folder of `--out`. For the files of ranks, the folder stands."""
    files = [folder / name for name in FILES if (folder / name).is_file()]
    return [folder] if not files and _rank_files(folder) else files


def _rank_files(folder: Path) -> dict[int, Path]:
    matches = (re.fullmatch(r"run-(\d+)\.json", path.name) for path in folder.glob("run-*"))
    return {int(match[1]): folder / match[0] for match in matches if match}


def run_from(document: Any, ranks: list[schema.RankRow] | None = None) -> Run:
    """The run of a document that another process has sent as JSON, with all ranks' rows."""
    checked = pydantic.TypeAdapter(schema.RunDocument).validate_python(document)
    return Run(checked if ranks is None else rank_tables.with_ranks(checked, ranks))


def _worst_of(files: dict[int, Path]) -> Run:
    """The worst rank's run. One file is in memory at a time, since there can be thousands."""

    def document(rank: int) -> schema.RunDocument:
        return document_of(_load_as(files[rank], Run, "A run", "track"))

    rows, sizes = {}, set()
    for rank in files:
        each = document(rank)
        rows[rank] = rank_tables.rank_row(each) | {"rank": rank}
        sizes.add(each["environment"].get("ranks"))
    if len(sizes) > 1:
        raise InspectorError(
            f"{files[rank].parent} has the ranks of jobs of different sizes. Remove the older "
            "files, or name one file."
        )
    return Run(
        rank_tables.with_ranks(document(rank_tables.worst_rank(rows.values())), list(rows.values()))
    )


def _read(path: str | os.PathLike[str]) -> Any:
    if not Path(path).exists() and re.fullmatch(r".+\.py:\w+|(hf|timm|torchvision):.+", str(path)):
        raise InspectorError(
            f"{path} is a target, and a file is needed here. Make one with `inspector run {path} "
            "--out DIR`."
        )
    try:
        content = Path(path).read_bytes()
        data = json.loads(gzip.decompress(content) if Path(path).suffix == ".gz" else content)
    except (ValueError, RecursionError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        if (suffix := Path(path).suffix.lower()) in _NOT_JSON:
            raise InspectorError(f"{path} is not JSON. {_NOT_JSON[suffix]}") from error
        raise InspectorError(f"{path} is damaged, or is not JSON ({error}). {_REMEDY}") from error
    except OSError as error:
        raise InspectorError(
            f"Cannot read {path}: {error.strerror}. Give the path of a JSON file that Inspector "
            "wrote."
        ) from error
    if not isinstance(data, dict) or str(data.get("format")) not in _FORMATS:
        raise InspectorError(
            f"{path} is not an Inspector profile, run, plan or audit. Give a file written by "
            "their save, or the JSON file of a command's --out."
        )
    latest, document_type, _ = _FORMATS[data["format"]]
    version = data.get("version")
    if isinstance(version, int) and version > latest:
        raise InspectorError(
            f"{path} has format version {version}, which is newer than the {latest} that this "
            "Inspector reads. Upgrade Inspector."
        )
    try:
        while migrate := migrations.MIGRATIONS.get((data["format"], data.get("version", 0))):
            migrate(data)
            data["version"] += 1
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise InspectorError(f"{path} is damaged ({describe(error)}). {_REMEDY}") from error
    try:
        return pydantic.TypeAdapter(document_type).validate_python(data)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise InspectorError(f"{path} is damaged at {place}: {first['msg']}. {_REMEDY}") from error

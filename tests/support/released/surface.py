"""The public surface: names, signatures, flags, columns, files and keys."""

import contextlib
import csv
import functools
import importlib
import inspect
import io
import json
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
import torch
import typer

import inspector
from tests.support.paths import DATA

MODULES = ("inspector", "inspector.export", "inspector.remedies")
EXPORTS = ("graph", "knapsack", "rotor", "rotor_text", "stages", "twremat")
TRANSFORMER = DATA / "profile-v2-transformer.json.gz"

FACTORY = """
import torch
from torch import nn

def build(batch=64):
    blocks = [nn.Sequential(nn.Linear(8, 32), nn.Dropout(), nn.Linear(32, 8)) for _ in range(2)]
    return nn.Sequential(*blocks), (torch.ones(batch, 8),)
"""
COMMAND_LINES = {
    "run": "run released.py:build --verify --out run",
    "track": "track released.py:build --out track",
    "audit": "audit released.py:build --out audit",
    "report": "report run --no-frontier",
    "compare": "compare run run --out compare",
    "plan": "plan transformer.json.gz --budget 6MiB --frontier plan/frontier.csv",
    "plan --verify": "plan released.py:build --budget 1GiB --verify",
    "plan over budget": "plan run --budget 1",
    "scale": "scale released.py:build --budget 64KiB --verify",
    "sweep": "sweep grid.toml --out sweep/points.csv --nodes sweep/nodes.csv --device cpu",
    "validate": "validate run --out validate",
    "gpus": "gpus",
    **{
        f"export {name}": f"export run --format {name}"
        for name in ("graph", "knapsack", "rotor", "rotor-text", "twremat")
    },
    "export snapshot": "export track --format snapshot --out export/snapshot.pickle",
}
# Their keys are the model's names, or are not in the manual.
OPAQUE = ("fields", "graph", "lines", "module_types", "settings", "weight_shapes")


def command(*arguments):
    """What `python -m inspector` prints."""
    with (
        mock.patch.object(sys, "argv", ["inspector", *arguments]),
        mock.patch.object(sys, "path", list(sys.path)),
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module("inspector", run_name="__main__")
    return output.getvalue()


@functools.cache
def command_results():
    """Each command's JSON object, and the header of each file that the commands write."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("released.py").write_text(FACTORY)
        Path("grid.toml").write_text("targets = ['released.py:build']\n[grid]\nbatch = [2]\n")
        Path("transformer.json.gz").write_bytes(TRANSFORMER.read_bytes())
        printed = {
            name: json.loads(command(*line.split(), "--json") or "{}")
            for name, line in COMMAND_LINES.items()
        }
        return printed, headers(Path(), "*/*")


def headers(folder, pattern):
    """The files that a user would look for, each with its columns if it is a CSV file."""
    return {
        path.relative_to(folder).as_posix(): next(csv.reader(path.read_text().splitlines()))
        if path.suffix == ".csv"
        else []
        for path in sorted(folder.glob(pattern))
        if path.suffix in (".csv", ".html", ".json", ".pickle", ".png")
    }


@functools.cache
def results():
    """One of everything that the functions give, under the name that the docs use for it."""
    exec(FACTORY, namespace := {})
    model, args = namespace["build"]()
    optimizer = torch.optim.AdamW(model.parameters())
    profile = inspector.inspect(model, args, verify=True)
    findings = inspector.audit(model, args)
    with inspector.track(model, optimizer) as run:
        model(*args).sum().backward()
        optimizer.step()
    with pytest.raises(inspector.BudgetError) as refusal:
        inspector.plan(profile, 0)
    with inspector.remedies.chunk_loss(model, "1.2") as loss_handle:
        pass
    with inspector.remedies.checkpoint(model[0]) as handle:
        pass
    return {
        "Profile": profile,
        "Run": run,
        "Audit": findings,
        "Plan": inspector.plan(profile, refusal.value.minimum_bytes),
        "Comparison": inspector.compare(profile, profile),
        "Scaling": inspector.fit_scaling(namespace["build"], batch=[2, 3, 5]),
        "Validation": inspector.validate(profile),
        "BudgetError": refusal.value,
        "Fit": inspector.load(DATA / "fit-v1-not-enough.json.gz"),
        "a watched Run": inspector.load(DATA / "run-v2-out-of-memory.json.gz"),
        "a chunked Plan": inspector.load(DATA / "plan-v2-offload-chunk.json.gz"),
        "Handle": handle,
        "chunk_loss's Handle": loss_handle,
        "Survey": inspector.remedies.survey(model, lambda: model(*args)),
        "export.snapshot": inspector.export.snapshot(run),
        **{f"export.{name}": getattr(inspector.export, name)(profile) for name in EXPORTS},
    }


def members(result):
    shown = ("_repr_html_", "__enter__")
    return {n: getattr(result, n) for n in dir(result) if not n.startswith("_") or n in shown}


def objects():
    return {
        name: members(result)
        for name, result in results().items()
        if not isinstance(result, pd.DataFrame | dict | str)
    }


def values():
    """The results, and their attributes."""
    attributes = {f"{o}.{n}": value for o, own in objects().items() for n, value in own.items()}
    return {**results(), **attributes, "Audit.attrs": results()["Audit"].attrs}


def exported():
    modules = map(importlib.import_module, MODULES)
    return {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}


def describe_names():
    def kind(value):
        if isinstance(value, pd.DataFrame):
            return "table"
        kinds = (bool, int, float, str, list, tuple, dict)
        plain = (each.__name__ for each in kinds if isinstance(value, each))
        return "method" if callable(value) else next(plain, "object")

    errors = {n: v for n, v in exported().items() if inspect.isclass(v) and n.endswith("Error")}
    classes = {n: v for n, v in exported().items() if inspect.isclass(v)}
    return {
        **{name: list(importlib.import_module(name).__all__) for name in MODULES},
        **{f"bases of {n}": [base.__name__ for base in v.__mro__[1:]] for n, v in errors.items()},
        **{o: [f"{n}: {kind(v)}" for n, v in own.items()] for o, own in objects().items()},
        "results": [f"{name}: {kind(value)}" for name, value in results().items()],
        "instances": [
            f"{name}: {own}"
            for name, value in results().items()
            for own, each in classes.items()
            if isinstance(value, each)
        ],
    }


def describe_signatures():
    def parameter(p):
        return [p.name, p.kind.name.lower(), *([] if p.default is p.empty else [repr(p.default)])]

    found = {}
    for name, value in {**exported(), **values()}.items():
        if inspect.isfunction(value) or inspect.ismethod(value) or inspect.isclass(value):
            with contextlib.suppress(ValueError):  # an exception's built-in constructor has none
                found[name] = list(map(parameter, inspect.signature(value).parameters.values()))
    return found


def describe_commands():
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as started:
        command()
    group, found = typer.main.get_command(started.call_args.args[0]), {}
    for name, each in {"inspector": group, **group.commands}.items():
        options = [p for p in each.params if p.param_type_name == "option"]
        found[name] = {
            "arguments": [[p.nargs, p.required] for p in each.params if p not in options],
            "required": [p.opts[0] for p in options if p.required],
            "flags": [
                f"{flag}{'' if p.is_flag else ' VALUE'}{'...' * p.multiple}"
                + ("" if p.required or p.default is None else f" (default {p.default})")
                for p in options
                if not p.hidden
                for flag in (*p.opts, *p.secondary_opts)
            ],
        }
    return found


def describe_columns():
    return {
        name: [f"{column}: {dtype}" for column, dtype in table.dtypes.items()]
        for name, table in values().items()
        if isinstance(table, pd.DataFrame)
    }


def describe_files():
    return command_results()[1]


def key_paths(value, prefix=""):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{prefix}{key}"
            if key not in OPAQUE:
                yield from key_paths(inner, f"{prefix}{key}.")
    elif isinstance(value, list):
        for inner in value:
            yield from key_paths(inner, prefix)


def describe_keys():
    dicts = {name: value for name, value in values().items() if isinstance(value, dict)}
    dicts |= {f"{name} --json": value for name, value in command_results()[0].items()}
    dicts["an estimator's keywords"] = keywords_given(TRANSFORMER)[0]
    return {name: list(dict.fromkeys(key_paths(value))) for name, value in dicts.items()}


SURFACE = {
    "names": describe_names,
    "signatures": describe_signatures,
    "commands": describe_commands,
    "columns": describe_columns,
    "files": describe_files,
    "keys": describe_keys,
}


def keywords_given(source):
    """What a user's estimator is told about each point."""
    given = []
    inspector.validate(source, lambda **keywords: given.append(keywords) or 1)
    return given

"""What can be read from each stored file, and how two such descriptions differ."""

import warnings

import pandas as pd
import pytest

import inspector
from tests.support.paths import DATA
from tests.support.released.surface import EXPORTS, keywords_given, members

PUBLISHED = ("korthikanti", "cookbook", "megatron", "megatron-selective", "llm-analysis")
PLANNABLE = ("profile-v2.json", "profile-v2-transformer.json.gz", "profile-v3-gpu.json.gz")
PROFILES = ("profile-v1.json", "profile-v3.json", *PLANNABLE)
RUNS = (
    "run-v1.json",
    "run-v1-transformer.json.gz",
    "run-v2.json",
    "run-v2-leaks.json.gz",
    "run-v2-out-of-memory.json.gz",
    "run-v2-played-rank.json.gz",
    "run-v2-ranks",
)
PLANS = ("plan-v1.json", "plan-v2.json", "plan-v2-offload-chunk.json.gz")
SAVABLE = (*PROFILES, *RUNS, *PLANS, "fit-v1.json", "fit-v1-not-enough.json.gz")
SWEEP = "sweep-v1-whole/study.csv"
STORED = (*SAVABLE, "audit-v1.json", "audit-v1-lines.json.gz", "sweep-v1.csv", SWEEP)


def plain(value):
    """As JSON would hold it. A table is its columns, each with its dtype."""
    if isinstance(value, pd.DataFrame):
        cells = value.astype(object).where(value.notna(), None)
        return {n: {"dtype": str(value[n].dtype), "rows": plain(list(cells[n]))} for n in value}
    if isinstance(value, dict):
        return {key: plain(inner) for key, inner in value.items()}
    if isinstance(value, tuple):
        return {"tuple": plain(list(value))}
    return [plain(inner) for inner in value] if isinstance(value, list) else value


def contents(result, but=()):
    found = {n: v for n, v in members(result).items() if not callable(v) and n not in but}
    if "advice" in found:
        found["advice"] = found["advice"].drop(columns="advice")
    return found


def plans(profile):
    found = {}
    for name, covered in {
        "step": {},
        "total": {"total": True},
        "adamw": {"optimizer": "adamw"},
    }.items():
        with pytest.raises(inspector.BudgetError) as refusal:
            inspector.plan(profile, 0, **covered)
        least, most = refusal.value.minimum_bytes, inspector.plan(profile, "1GiB", **covered)
        for quarters in (0, 1, 2, 3, 4) if name == "step" else (0, 2):
            budget = least + (most.needed_bytes - least) * quarters // 4
            plan = inspector.plan(profile, budget, **covered)
            found[f"{name} in {budget}"] = contents(plan, but=["code"])
    return found


def figures(name, path):
    """All that can be read from a stored file, but for text that is ours to reword."""
    if name.startswith("sweep"):
        validation = inspector.validate(path, lambda batch: 60 * batch)
        found = {"validation": contents(validation), "keywords": keywords_given(path)}
        if path.with_suffix(".profiles").exists():
            found["from its profiles"] = contents(inspector.validate(path, "operators"))
        return found
    loaded = inspector.load(path)
    if name.startswith("audit"):
        return {"findings": loaded, "attrs": loaded.attrs}
    found = {"contents": contents(loaded, but=["code"])}
    if name in PROFILES:
        with warnings.catch_warnings(action="ignore"):  # of their different environments
            found["comparisons"] = {
                other: contents(inspector.compare(DATA / other, loaded), but=["notices"])
                for other in PROFILES
            }
    if name in PLANNABLE:
        found["plans"] = plans(loaded)
        found["exports"] = {each: getattr(inspector.export, each)(loaded) for each in EXPORTS}
        found["exports"]["twremat with a budget"] = inspector.export.twremat(loaded, "1MiB")
        estimators = ["operators", "torchinfo", *(PUBLISHED if "transformer" in name else ())]
        found["validation"] = contents(inspector.validate(loaded, estimators))
        found["keywords"] = keywords_given(loaded)
    return found


def differences(then, now, place=""):
    """Where `now` lacks or changes something. It may have more keys and columns."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key, inner in then.items():
            if key in now:
                yield from differences(inner, now[key], f"{place}/{key}")
            else:
                yield f"{place}/{key} is missing"
    elif isinstance(then, list) and isinstance(now, list):
        if len(then) != len(now):
            yield f"{place} has {len(now)} entries, and had {len(then)}"
        for index, pair in enumerate(zip(then, now, strict=False)):
            yield from differences(*pair, f"{place}/{index}")
    elif now != (pytest.approx(then, rel=1e-9) if isinstance(then, float) else then):
        yield f"{place} is {now!r:.200}, and was {then!r:.200}"

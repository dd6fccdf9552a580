"""The dependency graph in the text format of the twremat solver."""

from __future__ import annotations

from inspector.export.dataflow import Compute, graph
from inspector.loading import ProfileOrPath, load_profile
from inspector.results.budget import parse_budget
from inspector.results.result import document_of


def twremat(profile: ProfileOrPath, budget: float | str | None = None) -> str:
    """The step as twremat's input, in microseconds. `budget` is a `memlimit` on `peak_bytes`."""
    lines, profile = ["p remat2"], load_profile(profile)
    if budget is not None:
        lines.append(f"memlimit {parse_budget(budget).of(document_of(profile)['peak_bytes'])}")
    flow = graph(profile)
    steps, data = flow["compute"], flow["data"]
    holders: dict[int, int] = {}  # by data: the line that stands for it
    results = {d["id"] for d in data if d["kind"] == "leaf_gradient" and not d["users"]}
    for step in steps:
        makers = {data[number]["maker"] for number in step["inputs"]}
        deps = {holders[number] for number in step["inputs"] if number in holders}
        deps.update(dep for dep in step["deps"] if dep not in makers)
        # The solver frees a node whole, so each of several results needs a line of its own.
        parts = step["outputs"] if len(step["outputs"]) > 1 else []
        is_result = not parts and not results.isdisjoint(step["outputs"])
        words = ["node", step["id"], "deps", *sorted(deps), _weight(step)]
        if is_result or step["has_effect"]:
            words.append("target")
        if step["phase"] == "loss":
            words.append("loss")
        lines.append(" ".join(map(str, words)))
        holders.update(dict.fromkeys(step["outputs"], step["id"]))
        for number in parts:
            holders[number] = len(steps) + number
            lines.append(
                f"node {holders[number]} deps {step['id']} cpu 1 mem {data[number]['bytes']} "
                f"overhead 0{' target' if number in results else ''}"
            )
    return "\n".join(lines) + "\n"


def _weight(step: Compute) -> str:
    if step["phase"] == "forward" and not step["outputs"]:
        if step["has_effect"]:
            return "effectful"
        if step["deps"] and not step["overhead_bytes"]:
            return "pointer"
    time = max(round(step["time_ms"] * 1000), 1)
    return f"cpu {time} mem {step['output_bytes']} overhead {step['overhead_bytes']}"

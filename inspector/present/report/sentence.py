"""What a report found, in one sentence."""

from __future__ import annotations

import collections

from inspector.present.report.contents import Contents
from inspector.present.screen.gpu_table import has_table, table_headline
from inspector.present.screen.layouts import layouts_headline
from inspector.present.screen.verdict import fit_headline, run_headline
from inspector.results.fit_schema import FitDocument
from inspector.results.gpu_rows import doubts
from inspector.results.holdings import held_tensors, holds_by_calls
from inspector.results.names import op_text
from inspector.results.places import lines_text, source_text
from inspector.results.schema import OutOfMemory, ProfileDocument, RunDocument
from inspector.results.sizes import format_size
from inspector.results.verdict import verdict_of


def sentence_of(contents: Contents) -> str:
    """It leaves out what was not reached, which the page says just beneath it."""
    if contents.fit and has_table(contents.fit):
        return table_headline(contents.fit)
    if contents.fit and contents.fit["layout_search"]:
        return " ".join([layouts_headline(contents.fit), *doubts(contents.fit)])
    if contents.fit and contents.fit["command"]:
        headline = fit_headline({**contents.fit, "not_reached": []})
        return " ".join([headline, *doubts(contents.fit)])
    if contents.fit:
        return _fit_sentence(contents.fit)
    if failure := contents.run and contents.run["out_of_memory"]:
        return _failure_sentence(failure)
    if contents.run and (headline := verdict_text(contents.run)):
        return headline
    if contents.profile:
        return profile_sentence(contents.profile)
    assert contents.run
    return _run_sentence(contents.run)


def verdict_text(run: RunDocument) -> str:
    return run_headline({**run, "not_reached": []})


def is_failure(contents: Contents) -> bool:
    """Whether the sentence is bad news."""
    if contents.fit:
        return not contents.fit["fits"]
    if not contents.run:
        return False
    verdict = verdict_of(contents.run)
    return bool(contents.run["out_of_memory"] or (verdict and not verdict.fits))


def _fit_sentence(document: FitDocument) -> str:
    size = f" at {document['varied']} {document['size']:,}" if document["varied"] else ""
    needed, capacity = document["needed_bytes"], format_size(document["capacity_bytes"])
    verdict = f"The job{size} {'fits' if document['fits'] else 'does not fit'}"
    if document["fits"] is None:
        return f"Inspector cannot tell whether the job{size} fits. {' '.join(doubts(document))}"
    if needed is None:
        return f"{verdict}: it needs more than the GPU's {capacity}."
    return f"{verdict}: it needs {format_size(needed)}, and the GPU has {capacity}."


def _failure_sentence(failure: OutOfMemory) -> str:
    step = f" in step {failure['step']:,}" if failure["step"] else ""
    size = failure["requested_bytes"]
    call = f" in `{op_text(failure['op'])}`" if "op" in failure else ""
    return (
        f"{'Host memory' if failure.get('on_host') else 'Memory'} ran out{step}, when "
        f"{failure_lines(failure) or 'an unknown line'} asked for "
        f"{'more' if size is None else format_size(size)}{call}."
    )


def failure_lines(failure: OutOfMemory) -> str:
    return lines_text(failure.get("user_source"), failure.get("function"), failure["source"])


def profile_sentence(document: ProfileDocument) -> str:
    held = document["held_bytes"]
    if not held:
        return "Forward leaves nothing in memory for backward."
    lines: collections.Counter[str] = collections.Counter()
    for row in held_tensors(document):
        lines[row["source"] or ""] += row["bytes"]
    source, by_line = lines.most_common(1)[0]
    where, size = _home(document)
    return (
        f"Of the {format_size(held)} held at the end of forward, {size / held:.0%} is made in "
        f"{where}, and {by_line / held:.0%} by one line, {source_text(source)}."
    )


def _home(document: ProfileDocument) -> tuple[str, int]:
    """The narrowest class of module that holds over half, or else the one that holds most."""
    types = {row["module"]: row["type"] for row in document["modules"]}
    sizes: collections.Counter[str] = collections.Counter()
    members = collections.defaultdict(list)
    for row in document["modules"]:
        parts = row["module"].split(".")
        outer = (types.get(".".join(parts[:depth])) for depth in range(1, len(parts)))
        if row["module"] and holds_by_calls(row) and row["type"] not in outer:
            sizes[row["type"]] += row["mem_held"] or 0
            members[row["type"]].append(row["module"])
    most = [kind for kind in reversed(sizes) if 2 * sizes[kind] > document["held_bytes"]]
    kind = (
        min(most, key=sizes.__getitem__) if most else max(sizes, key=sizes.__getitem__, default="")
    )
    own = sum(row["bytes"] for row in held_tensors(document) if not row["module"])
    if own > sizes[kind] or not kind:
        return "the model's own forward and the loss", own
    names = members[kind]
    where = f"the {kind} module {names[0]}" if len(names) == 1 else f"{len(names):,} {kind} modules"
    return where, sizes[kind]


def _run_sentence(document: RunDocument) -> str:
    sizes = collections.Counter(document["at_peak"])
    if not (total := sizes.total()):
        return "The block had no tensors in memory."
    shares = [
        f"{size / total:.0%} is {category.replace('_', ' ')}"
        for category, size in sizes.most_common(2)
        if size
    ]
    return f"Of the {format_size(total)} in memory at the peak, {' and '.join(shares)}."

"""What each operator saves and what it needs, under every pattern of `requires_grad`.

`inspect` says what is saved, and `audit` what is never read. This also writes docs/operators.md.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import pandas as pd
import torch

import inspector
from experiments.common import RESULTS, write_table, write_text
from experiments.operators import Operator, operators

SMALLEST_BYTES = 64  # as in an audit
RESULT, EXTRA = "result", "extra"


class Probe(torch.nn.Module):
    """Calls an operator on copies, so that its operands are activations and could be freed."""

    def __init__(self, operator: Operator, call: Callable[..., Any], wanted: Collection[str]):
        super().__init__()
        self.call = call
        self.operands = {
            name: tensor.clone().requires_grad_(name in wanted)
            for name, tensor in operator.operands.items()
        }
        self.pinned_names: Collection[str] = ()
        self.saves_result = False

    def forward(self) -> torch.Tensor:
        copies = {name: tensor.clone() for name, tensor in self.operands.items()}
        output = self.call(*copies.values())
        result = output[0] if isinstance(output, tuple) else output
        self.pinned = [{**copies, RESULT: result}[name] for name in self.pinned_names]
        return (result.asinh() if self.saves_result else result).sum()


def kept_by(probe: Probe) -> dict[str, int]:
    """Bytes by operand, for the result, and for whatever else the operator keeps."""
    probe.saves_result = True  # by a second node, which tells it from the rest
    profile = inspector.inspect(probe, timing=False)
    probe.saves_result = False
    assert not profile.unmeasured
    nodes = profile.nodes["node"].tolist()
    copies, marker = dict(zip(nodes, probe.operands, strict=False)), nodes[-2]
    kept: dict[str, int] = {}
    for row in profile.saved.itertuples():
        if row.saved_by != (marker,) and row.bytes >= SMALLEST_BYTES:
            name = RESULT if marker in row.saved_by else copies.get(row.node, EXTRA)
            kept[name] = kept.get(name, 0) + row.bytes
    return {name: kept[name] for name in (*probe.operands, RESULT, EXTRA) if name in kept}


def unused_in(probe: Probe, kept: dict[str, int]) -> dict[str, int]:
    def unused_bytes(pinned: Collection[str]) -> int:
        probe.pinned_names = pinned  # an audit passes over what the model itself refers to
        findings = inspector.audit(probe)
        assert not findings.attrs["unchecked"]
        return int(findings.query("kind == 'unused'")["bytes"].sum())

    if not kept or not unused_bytes(()):
        return {}
    named = kept.keys() - {EXTRA}
    extra = unused_bytes(named)
    sizes = {
        name: unused_bytes(named - {name}) - extra if name in named else extra for name in kept
    }
    return {name: size for name, size in sizes.items() if size}


def rows_of(operator: Operator) -> Iterator[dict[str, Any]]:
    floats = [name for name, tensor in operator.operands.items() if tensor.is_floating_point()]
    free = [name for name in floats if name not in operator.constants]
    patterns = [p for n in range(len(free)) for p in itertools.combinations(free, n + 1)]
    for call, wanted in itertools.product(
        filter(None, (operator.call, operator.in_place)), patterns
    ):
        probe = Probe(operator, call, wanted)
        kept = kept_by(probe)
        unused = unused_in(probe, kept)
        yield {
            "operator": operator.name,
            "in_place": call is operator.in_place,
            "operands": " ".join(operator.operands),
            "requires_grad": " ".join(wanted),
            "saves": " ".join(kept),
            "needs": " ".join(name for name in kept if kept[name] > unused.get(name, 0)),
            "unused": " ".join(unused),
            "saved_bytes": sum(kept.values()),
            "unused_bytes": sum(unused.values()),
        }


PAGE = """\
# What does this op keep?

`python -m experiments.catalogue` writes this page and [its table](../results/operators.csv), which
has {count} operators under every pattern of `requires_grad`: {cases} cases. They were measured with
torch {version} on CPU in float32, where dropout, the norms and attention differ from CUDA's.

Operands have torch's names. `result` is the output, which after an in-place call is the first
operand. `extra` is anything else: a mask, indices, statistics, or a copy of an operand from before
it was overwritten. Tensors under 64 bytes are left out.

## Kept needlessly

These are saved although, by [the audit's experiment](audit.md#how-it-decides), only the gradients
in the last column read them. When none of those is wanted and no other call needs the tensor, it
is waste. For `extra`, that may hold for only a part.

| Operator | Keeps | Read by the gradient of |
|---|---|---|
{needless}

## Kept for each gradient

Each entry names an operand, and what the operator keeps if only that one requires a gradient. With
several, see the table.

| Operator | Out of place | In place, if it differs |
|---|---|---|
{kept}
"""


def page(table: pd.DataFrame) -> str:
    def listed(names: str) -> str:
        return ", ".join(f"`{name}`" for name in names.split()) or "nothing"

    def per_gradient(rows: pd.DataFrame) -> str:
        single = rows[~rows["requires_grad"].str.contains(" ")]
        if single["saves"].nunique() == 1:
            return listed(single["saves"].iloc[0])
        return "; ".join(f"for `{r.requires_grad}`: {listed(r.saves)}" for r in single.itertuples())

    needless, kept = [], []
    for name, rows in table.groupby("operator", sort=True):
        plain, in_place = (per_gradient(rows[rows["in_place"] == flag]) for flag in (False, True))
        kept.append(f"| {name} | {plain} | {'' if in_place == plain else in_place} |")
        for tensor in dict.fromkeys(" ".join(rows["unused"]).split()):
            single = rows[~rows["requires_grad"].str.contains(" ") & ~rows["in_place"]]
            readers = [
                r.requires_grad
                for r in single.itertuples()
                if tensor in r.saves.split() and tensor not in r.unused.split()
            ]
            needless.append(f"| {name} | `{tensor}` | {listed(' '.join(readers))} |")
    return PAGE.format(
        count=table["operator"].nunique(),
        cases=len(table),
        version=torch.__version__.partition("+")[0],
        needless="\n".join(needless),
        kept="\n".join(kept),
    )


def main() -> None:
    rows = [row for operator in operators() for row in rows_of(operator)]
    write_table("operators", rows)
    write_text(RESULTS.parent / "docs" / "operators.md", page(pd.DataFrame(rows)))


if __name__ == "__main__":
    main()

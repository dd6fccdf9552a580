"""Inspector beside the oracle on the six test models, GPT-2 small and the awkward cases."""

from __future__ import annotations

from experiments.common import compare, write_table
from tests.awkward import AWKWARD
from tests.cases import CASES
from tests.models import MODELS
from tests.support import gpt2_small, steps_to_settle


def main() -> None:
    groups = {"models": {**MODELS, "gpt2_small": gpt2_small}, "cases": {**CASES, **AWKWARD}}
    for table, factories in groups.items():
        rows = [
            {"model": name, **compare(factory, steps_to_settle(name))}
            for name, factory in factories.items()
        ]
        write_table(table, rows)


if __name__ == "__main__":
    main()

"""How the losses of a batch's parts add up to the whole batch's, and the lines that do it."""

from __future__ import annotations

import enum
import json
from typing import NamedTuple

IGNORE_INDEX = -100  # torch's default

Key = tuple[str | int, ...]  # the indices that lead to one of the model's inputs


class Reduction(enum.Enum):
    MEAN = "mean"
    SUM = "sum"


class Tokens(NamedTuple):
    """The tokens that a loss counts: those at which one input is not `ignored`."""

    key: Key
    ignored: int
    shifted_axis: int | None  # 0 or -1, if the first token along it is never predicted

    def code(self) -> str:
        indices = "".join(f"[{json.dumps(each)}]" for each in self.key)
        shift = {None: "", 0: "[1:]", -1: "[..., 1:]"}[self.shifted_axis]
        return f"(batch{indices}{shift} != {self.ignored}).sum()"


class Weighting(NamedTuple):
    reduction: Reduction = Reduction.MEAN
    tokens: Tokens | None = None  # what it is a mean over, if not the examples

    def code(self, parts: int, ranks: int | None, sharing_ranks: int = 1) -> list[str]:
        """The lines for backward and the update, with so many `parts` on each of the `ranks`.

        Args:
            sharing_ranks: How many ranks now share what was one rank's batch. Their gradients are
                averaged, which a summed loss has to undo.
        """
        update = ["optimizer.step()", "optimizer.zero_grad()"]
        if self.tokens is None:
            if self.reduction is Reduction.SUM:
                loss = f"(loss * {sharing_ranks})" if sharing_ranks > 1 else "loss"
                lines = [f"{loss}.backward()  # the loss is a sum"]
            else:
                loss = f"(loss / {parts})" if parts > 1 else "loss"
                lines = [f"{loss}.backward()  # for a loss that is a mean over the examples"]
        else:
            total = f"tokens if number % {parts} == 1 else total + tokens"
            lines = [
                f"tokens = {self.tokens.code()}  # `batch` has the model's inputs",
                "(loss * tokens).backward()",
                f"total = {total if parts > 1 else 'tokens'}",
            ]
            update = [
                *(["torch.distributed.all_reduce(total)"] if ranks else []),
                "for weight in model.parameters():",
                "    if weight.grad is not None:",
                f"        weight.grad /= total.clamp(min=1){f' / {ranks}' if ranks else ''}",
                *update,
            ]
        if parts == 1:
            return lines + update
        return [*lines, f"if number % {parts} == 0:", *(f"    {line}" for line in update)]

"""A cap on the length of training's batches, which cuts off the ends of the longest examples."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from inspector.jobs.job import Job
from inspector.remedies.commands.loops import names
from inspector.remedies.commands.loops.base import LoopRemedy, Scripts
from inspector.remedies.commands.loops.editing import LOOPS
from inspector.remedies.commands.loops.splitting import indexed
from inspector.remedies.commands.loops.step import StepCode, backwards_of, step_code
from inspector.remedies.commands.options import CannotChange
from inspector.remedies.commands.remedy import PER_BATCH
from inspector.remedies.commands.trainers.length import round_caps, sentence_on_cut, shares_cut
from inspector.results.schema import RunDocument


class CutBatches(LoopRemedy):
    name, phrase = "length_cap", "a cap on the length"
    suits_pipelines = False
    changes_results = True

    def __init__(
        self, base: Job, run: RunDocument, lengths: list[tuple[int, int]], cap: int
    ) -> None:
        super().__init__(base, run)
        self._cap, self._cut = cap, shares_cut(lengths, cap)
        self.leaves = dict.fromkeys(PER_BATCH, cap / lengths[-1][0])
        self.drawback = 12 + 200 * self._cut[1]

    @classmethod
    def strengths(cls, base: Job, run: RunDocument) -> Iterator[LoopRemedy]:
        trained = [each for each in run["script"].get("batches", []) if not each["is_evaluation"]]
        if len(trained) == 1 and (lengths := trained[0]["lengths"]):
            yield from (cls(base, run, lengths, cap) for cap in round_caps(lengths[-1][0]))

    def is_wanted(self) -> bool:
        shape = self.trained_calls[0]["shape"] if self.trained_calls else None
        is_text = (
            shape is not None and len(shape) == 2 and not self.trained_calls[0]["takes_floats"]
        )
        loader = self.trained_calls[0]["loader"] if is_text else None
        if shape is None or loader is None or len(backwards_of(self.loop)) != 1:
            return False
        return self.loop["loaders"][loader]["batch_size"] in (shape[0], None)

    def edit(self, scripts: Scripts) -> None:
        [backward], shape = backwards_of(self.loop), self.trained_calls[0]["shape"]
        ran = step_code(Scripts(self.base, self.base), self.loop, backward)
        step = step_code(scripts, self.loop, backward)
        if re.search(r"""padding_side\W+left""", step.script.text):
            raise CannotChange("With padding on the left, a cut would take from short examples.")
        lines = []
        for name in names.free(ran.statements):
            variable = backward["variables"].get(name)
            items = [each for each in variable["items"] if len(each.shape) > 1] if variable else []
            if any(each.shape[:1] == (shape or ())[:1] and each.shape != shape for each in items):
                raise CannotChange(f"`{name}` has another length than the model's input.")
            for item in (each for each in items if each.shape == shape):
                place = indexed(name, item.key)
                # A loss often takes a `view` of its labels.
                lines.append(f"{place} = {place}[:, :{self._cap}].contiguous()")
        step.script.insert_before(_start_of(step, _depth(ran)), lines)

    def words(self) -> str:
        return f"a cap of {self._cap:,} tokens"

    def caveat(self) -> str:
        return sentence_on_cut(self._cut)


def _loops(step: StepCode) -> list[ast.stmt]:
    return [each for each in step.script.around(step.statements[0]) if isinstance(each, LOOPS)]


def _depth(step: StepCode) -> int:
    return len(_loops(step))


def _start_of(step: StepCode, depth: int) -> ast.stmt:
    """The step's first statement, also if another remedy has put it in a loop over parts."""
    if _depth(step) == depth:
        return step.statements[0]
    block = step.script.block(loop := _loops(step)[0])
    before = block[block.index(loop) - 1]
    # The labels are counted just before that loop, for each part's share.
    shares = [each for each in loop.body if each not in step.statements]  # type: ignore[attr-defined]
    is_count = names.written(before) & (names.read(*shares) - names.read(loop.iter))  # type: ignore[attr-defined]
    return before if is_count else loop

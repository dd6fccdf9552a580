"""Forward in bfloat16: under autocast, or with the weights in it too."""

from __future__ import annotations

import ast

from inspector.remedies.commands.loops.base import LoopRemedy, Scripts, place_for_setup
from inspector.remedies.commands.loops.editing import LoopSource, callee_name, calls_in
from inspector.remedies.commands.loops.step import backwards_of, simple_statement, step_code
from inspector.remedies.commands.options import CannotChange
from inspector.remedies.commands.remedy import PER_BATCH, PER_WEIGHT
from inspector.results.schema import TraceStorage


def _header(script: LoopSource) -> str:
    torch = script.imported("torch")
    return f'with {torch}.autocast("cuda", {torch}.bfloat16):'


class _InBfloat16(LoopRemedy):
    changes_results = True

    def is_wanted(self) -> bool:
        is_float32 = bool(self.models) and all(each["is_float32"] for each in self.models)
        return is_float32 and self.loop["has_bfloat16"]

    def autocast_steps(self, scripts: Scripts) -> None:
        """Put each step's forward and loss under autocast, and leave its backward outside."""
        covered = []
        for backward in backwards_of(self.loop):
            step = step_code(scripts, self.loop, backward)
            if not isinstance(step.loss, ast.Name) and calls_in(step.loss):
                name = step.script.fresh_name("loss")
                code = step.script.code_of(step.loss)
                if "\n" in code and not isinstance(step.loss, ast.Call):
                    code = f"({code})"
                step.script.insert_before(step.statements[-1], [f"{name} = {code}"])
                step.script.replace(step.loss, name)
                scripts.apply()
                step = step_code(scripts, self.loop, backward)
            step.script.wrap(step.statements[:-1], _header(step.script))
            covered += step.calls
            scripts.apply()
        if not all(each in covered for each in self.trained_calls):
            raise CannotChange("Not every forward is beside its backward.")


class ForwardUnderAutocast(_InBfloat16):
    name, phrase = "autocast", "autocast to bfloat16"
    suits_pipelines = False
    drawback = 5

    def is_wanted(self) -> bool:
        return super().is_wanted() and not any(each["has_autocast"] for each in self.trained_calls)

    def edit(self, scripts: Scripts) -> None:
        self.autocast_steps(scripts)

    def share_left(self, storage: TraceStorage) -> float:
        return 0.65 if storage["category"] in PER_BATCH and storage["dtype"] == "float32" else 1


class ModelInBfloat16(_InBfloat16):
    name, phrase = "bfloat16_weights", "weights in bfloat16"
    suits_pipelines = False
    includes = frozenset({"autocast"})
    drawback = 22

    def is_wanted(self) -> bool:
        """DDP's buckets and FSDP's shards keep the dtype that they were made with."""
        return super().is_wanted() and not any(each["is_wrapped"] for each in self.models)

    def edit(self, scripts: Scripts) -> None:
        for model in self.models:
            script, statement, name = place_for_setup(scripts, model)
            if any(callee_name(each) == "GradScaler" for each in calls_in(script.tree)):
                raise CannotChange("A scaler needs gradients in float32.")
            script.insert_before(statement, [f"{name}.to({script.imported('torch')}.bfloat16)"])
        scripts.apply()
        # Inputs in float32 have to be converted, which autocast does wherever they are used.
        calls = [e for e in self.loop["calls"] if e["takes_floats"] and not e["has_autocast"]]
        if any(each["is_trained"] for each in calls):
            self.autocast_steps(scripts)
        others = {simple_statement(scripts, e["stack"]) for e in calls if not e["is_trained"]}
        for script, statement in others:
            script.wrap([statement], _header(script))

    def caveat(self) -> str:
        return "Updates that are small beside their weight are then lost to rounding."

    def share_left(self, storage: TraceStorage) -> float:
        is_changed = storage["category"] in (*PER_BATCH, *PER_WEIGHT)
        return 0.5 if is_changed and storage["dtype"] == "float32" else 1

"""DeepSpeed's ZeRO: a higher stage, and the optimizer or the weights on the host."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from typing import NamedTuple

from inspector.jobs.job import Job
from inspector.remedies.commands.options import CannotChange, PythonSource, setup_of
from inspector.remedies.commands.options.constants import literal
from inspector.remedies.commands.remedy import EVERY_MOMENT
from inspector.remedies.commands.trainers.remedy import TrainerRemedy
from inspector.remedies.commands.trainers.script import TrainingScript
from inspector.results.schema import RunDocument, TraceStorage
from inspector.results.setup_schema import SetupValues

_TABLE = "zero_optimization"
_GATHERS = "stage3_gather_16bit_weights_on_model_save"  # or else Trainer saves no weights
_GATHERED = 0.15  # of the weights, the share that stage 3 has gathered at a time
# ms-swift's, TRL's and Lightning's names for whole configurations.
_PRESET = re.compile(r"(zero|deepspeed_stage_)\d(_offload)?")


class ZeroLevel(NamedTuple):
    stage: int
    offloads_optimizer: bool = False
    offloads_weights: bool = False

    @classmethod
    def of(cls, config: SetupValues) -> ZeroLevel:
        optimizer, weights = (
            config.get(f"{_TABLE}.offload_{what}.device") in ("cpu", "nvme")
            for what in ("optimizer", "param")
        )
        stage = config.get(f"{_TABLE}.stage")
        return cls(stage if isinstance(stage, int) else 0, optimizer, weights)


class ZeroStage(TrainerRemedy):
    """Its strength is a `ZeroLevel`."""

    name, phrase = "sharding", "a higher stage of ZeRO"
    suits_pipelines = False
    helps = EVERY_MOMENT

    def __init__(self, script: TrainingScript, strength: ZeroLevel) -> None:
        super().__init__(script, strength)
        self._old = old = ZeroLevel.of(script.values_of("deepspeed"))
        self._new = new = strength
        stages = 2 * (new.stage - old.stage) + (12 if new.stage == 3 > old.stage else 0)
        self._moves_optimizer = new.offloads_optimizer and not old.offloads_optimizer
        self._moves_weights = new.offloads_weights and not old.offloads_weights
        self.extra_time_percent = stages + 100 * (self._moves_optimizer + self._moves_weights)

    @classmethod
    def strengths(cls, script: TrainingScript) -> Iterable[ZeroLevel]:
        if not (config := script.values_of("deepspeed")):
            return []
        old = ZeroLevel.of(config)
        levels = [
            ZeroLevel(stage, old.offloads_optimizer) for stage in (1, 2, 3) if script.ranks > 1
        ]
        levels += [ZeroLevel(2, True), ZeroLevel(3, True), ZeroLevel(3, True, True)]
        return [
            new
            for new in dict.fromkeys(levels)
            if new != old and all(after >= before for after, before in zip(new, old, strict=True))
        ]

    def applies(self) -> bool:
        return True

    def words(self) -> str:
        moved = {"the optimizer": self._moves_optimizer, "the weights": self._moves_weights}
        what = " and ".join(name for name, moves in moved.items() if moves)
        return f"ZeRO stage {self._new.stage}{what and f' with {what} on the host'}"

    def change(self, job: Job) -> Job:
        options, new = self.script.options.of(job), self._new
        if paths := options.files_with(_TABLE):
            for key, value in self._keys().items():
                job = options.of(job).in_file(paths[0], f"{_TABLE}.{key}").set(value)
            return job
        for name in ("deepspeed", "strategy", "accelerate_config"):
            option = options.launcher(name) if name == "accelerate_config" else options.find(name)
            if option and (preset := _PRESET.fullmatch(str(option.value))):
                return option.set(f"{preset[1]}{new.stage}{'_offload' * new.offloads_optimizer}")
        if (option := options.launcher("deepspeed_config.zero_stage")) and option.value is not None:
            return self._in_accelerates_file(job)
        if self.script.find("zero_stage"):
            on_host = self.script.switch("adam_offload", "offload") if self._moves_optimizer else {}
            return options.changed({"zero_stage": new.stage, **on_host})
        return self._in_code(job)

    def _keys(self) -> dict[str, object]:
        """Those of `zero_optimization` that change."""
        keys: dict[str, object] = {}
        if self._new.stage != self._old.stage:
            keys["stage"] = self._new.stage
            if self._new.stage == 3 and self.script.values_of("accelerate"):
                keys[_GATHERS] = True
        if self._moves_optimizer:
            keys["offload_optimizer"] = {"device": "cpu"}
        if self._moves_weights:
            keys["offload_param"] = {"device": "cpu"}
        return keys

    def _in_accelerates_file(self, job: Job) -> Job:
        names = {"stage": "zero_stage", _GATHERS: "zero3_save_16bit_model"}
        for key, value in self._keys().items():
            name = f"deepspeed_config.{names.get(key, f'{key}_device')}"
            if not (option := self.script.options.of(job).launcher(name)):
                raise CannotChange(f"Accelerate's `{name}` cannot be set.")
            job = option.set(value if key in names else "cpu")
        return job

    def _in_code(self, job: Job) -> Job:
        """For a configuration that the script has as a dict."""
        source = PythonSource(job, self.script.setup.get("program", ""))
        for node in ast.walk(source.tree):
            pairs = zip(node.keys, node.values, strict=True) if isinstance(node, ast.Dict) else ()
            for key, table in pairs:
                if key and literal(key) == _TABLE and isinstance(old := literal(table), dict):
                    source.set_value(table, old | self._keys())
                    return source.applied()
        raise CannotChange("DeepSpeed's configuration is not in a file that can be changed.")

    def share_left(self, storage: TraceStorage) -> float:
        category, shard = storage["category"], 1 / self.script.ranks

        def begins(stage: int) -> bool:
            return self._old.stage < stage <= self._new.stage

        if category == "parameter":
            return (
                _GATHERED if self._moves_weights else min(shard + _GATHERED, 1) if begins(3) else 1
            )
        if category == "optimizer_state":
            return 0 if self._moves_optimizer else shard if begins(1) else 1
        is_flat = category == "temporary" and len(storage["shape"] or ()) == 1
        if category == "gradient" or is_flat:
            return 0.1 if self._moves_optimizer else shard if begins(2) else 1
        return 1

    def host_bytes(self) -> int:
        """For each rank: the state, with the weights' copy, and the gradients in float32."""
        state = self.script.bytes_of("optimizer_state") * 4 // 3 if self._moves_optimizer else 0
        state //= self.script.ranks if self._old.stage == 0 else 1
        weights = self.script.bytes_of("parameter") if self._moves_weights else 0
        return state + weights // (1 if self._old.stage == 3 else self.script.ranks)

    def took_effect(self, run: RunDocument) -> bool:
        trainers = setup_of(run).get("trainers", {})
        return (
            "deepspeed" in trainers and ZeroLevel.of(trainers["deepspeed"]["values"]) == self._new
        )

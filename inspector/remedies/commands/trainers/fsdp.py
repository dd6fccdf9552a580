"""FSDP's settings, as Accelerate's file, Trainer's `fsdp_config` and axolotl's have them."""

from __future__ import annotations

from typing import Any

from inspector.jobs.job import Job
from inspector.remedies.commands.options import CannotChange
from inspector.remedies.commands.remedy import EVERY_MOMENT, PER_WEIGHT, TRAINING
from inspector.remedies.commands.trainers.remedy import OptionValues, TrainerRemedy
from inspector.remedies.commands.trainers.script import TrainingScript
from inspector.results.schema import RunDocument, TraceStorage

_GATHERED = 0.1  # of the weights, the share that a sharded model has gathered at a time


class FsdpOptions:
    """The settings are named as in Accelerate's file, without its `fsdp_`."""

    def __init__(self, script: TrainingScript) -> None:
        self._script = script
        self.is_used = script.values_of("accelerate").get("distributed_type") == "FSDP"

    def value(self, setting: str) -> Any:
        """As Accelerate's plugin had it."""
        return self._script.values_of("accelerate").get(f"fsdp_plugin.{setting}")

    def changed(self, job: Job, setting: str, value: Any) -> Job:
        script, options = self._script, self._script.options.of(job)
        if not (script.values_of("transformers").get("fsdp") or script.frontend == "axolotl"):
            if option := options.launcher(f"fsdp_config.fsdp_{setting}"):
                return option.set(value)
            raise CannotChange("FSDP's settings are not in a file of Accelerate's.")
        if setting == "offload_params" and script.frontend != "axolotl":
            setting = "cpu_offload"
        for name in (
            f"fsdp_{setting}",
            setting if setting != "cpu_offload" else "fsdp_config.cpu_offload",
        ):
            if (option := options.find(name)) and option.is_given and option.place != "code":
                return option.set(value)
        for path in options.files_with("fsdp_config"):
            if isinstance(options.in_file(path, "fsdp_config").value, dict):
                return options.in_file(path, f"fsdp_config.{setting}").set(value)
        table = options.find("fsdp_config")
        if table and isinstance(table.value, str) and (file := self._file(table.value)):
            return options.in_file(file, setting).set(value)
        if table is None or (table.is_given and not isinstance(table.value, dict)):
            raise CannotChange("The keys of `fsdp_config` are not written where it is set.")
        return table.set({**(table.value if table.is_given else {}), setting: value})

    def _file(self, name: str) -> str | None:
        paths = self._script.setup.get("files", [])
        return next((path for path in paths if path.endswith(name.removeprefix("./"))), None)


def share_when_sharded(storage: TraceStorage, ranks: float) -> float:
    if storage["category"] == "optimizer_state":
        return 1 / ranks
    return min(1 / ranks + _GATHERED, 1) if storage["category"] in PER_WEIGHT else 1


class _FsdpRemedy(TrainerRemedy):
    def __init__(self, script: TrainingScript, strength: None = None) -> None:
        super().__init__(script)
        self.fsdp = FsdpOptions(script)


class FsdpWrapping(_FsdpRemedy):
    name, phrase = "fsdp_wrapping", "an FSDP unit for each block"
    helps = TRAINING | {"evaluation"}

    def applies(self) -> bool:
        return self.fsdp.is_used and self.script.facts.get("wraps_blocks") is False

    def change(self, job: Job) -> Job:
        return self.fsdp.changed(job, "auto_wrap_policy", "TRANSFORMER_BASED_WRAP")

    def share_left(self, storage: TraceStorage) -> float:
        """One unit gathers all weights at once, and has all their gradients."""
        if storage["category"] in ("parameter", "gradient", "communication"):
            return 0.4
        is_flat = len(storage["shape"] or ()) < 2
        return 0.2 if storage["category"] == "temporary" and is_flat else 1


class FsdpResharding(_FsdpRemedy):
    name, phrase = "sharding", "FSDP's full sharding"
    helps = TRAINING | {"evaluation"}
    extra_time_percent = 8

    def applies(self) -> bool:
        settings = map(self.fsdp.value, ("reshard_after_forward", "sharding_strategy"))
        keeps = (False, "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "_HYBRID_SHARD_ZERO2")
        return self.fsdp.is_used and any(each is not None and each in keeps for each in settings)

    def change(self, job: Job) -> Job:
        old = self.script.options.launcher("fsdp_config.fsdp_sharding_strategy")
        setting = "sharding_strategy" if old and old.is_given else "reshard_after_forward"
        value = True if self.fsdp.value("fsdp_version") == 2 else "FULL_SHARD"
        return self._with_strategy(job) or self.fsdp.changed(job, setting, value)

    def _with_strategy(self, job: Job) -> Job | None:
        """Trainer's older form has it among the words of `fsdp`."""
        option = self.script.options.of(job).find("fsdp")
        if option and isinstance(option.value, str) and "shard" in option.value:
            others = [word for word in option.value.split() if "shard" not in word]
            return option.set(" ".join(["full_shard", *others]))
        return None

    def share_left(self, storage: TraceStorage) -> float:
        return 0.4 if storage["category"] in ("parameter", "communication") else 1


class FsdpShardedStateDict(_FsdpRemedy):
    name, phrase = "sharded_state_dict", "a sharded state dict"
    helps = frozenset({"saving"})
    drawback = 3

    def applies(self) -> bool:
        is_full = self.fsdp.value("state_dict_type") == "FULL_STATE_DICT"
        return self.fsdp.is_used and is_full and not self.script.value("save_only_model")

    def change(self, job: Job) -> Job:
        return self.fsdp.changed(job, "state_dict_type", "SHARDED_STATE_DICT")

    def caveat(self) -> str:
        return "Each rank saves its own part. `accelerate merge-weights` joins the parts."

    def share_left(self, storage: TraceStorage) -> float:
        return 1 if storage["category"] in PER_WEIGHT else 0.05


class FsdpOffloading(_FsdpRemedy):
    name, phrase = "weights_on_host", "FSDP's shards on the host"
    helps = EVERY_MOMENT
    extra_time_percent = 150

    def applies(self) -> bool:
        if self.script.is_torchtune:
            return self.script.ranks > 1 and bool(self.values())
        return self.fsdp.is_used and self.script.facts.get("offloads_weights") is False

    def values(self) -> OptionValues:
        is_off = self.script.is_torchtune and not self.script.value("fsdp_cpu_offload")
        return {"fsdp_cpu_offload": True} if is_off else {}

    def change(self, job: Job) -> Job:
        return (
            super().change(job) if self.values() else self.fsdp.changed(job, "offload_params", True)
        )

    def share_left(self, storage: TraceStorage) -> float:
        return {"parameter": 0.2, "gradient": 0.2, "optimizer_state": 0}.get(storage["category"], 1)

    def host_bytes(self) -> int:
        return self.script.bytes_of(*PER_WEIGHT)


class FsdpForDdp(TrainerRemedy):
    name, phrase = "sharding", "FSDP in place of DDP"
    suits_pipelines = False
    helps = EVERY_MOMENT - {"loading"}
    extra_time_percent, drawback = 10, 10

    def values(self) -> OptionValues:
        if self.script.ranks == 1 or is_sharded(self.script) or self.script.values_of("deepspeed"):
            return {}
        return fsdp_values(self.script)

    def share_left(self, storage: TraceStorage) -> float:
        is_bucket = storage["category"] == "communication"
        return _GATHERED if is_bucket else share_when_sharded(storage, self.script.ranks)

    def took_effect(self, run: RunDocument) -> bool:
        return is_sharded(TrainingScript(self.base, run))


def fsdp_values(script: TrainingScript) -> OptionValues:
    """The options that turn FSDP on, with a unit for each block."""
    if script.frontend == "axolotl":
        config = {"auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "reshard_after_forward": True}
        return {"fsdp_version": 2, "fsdp_config": config}
    if script.frontend == "swift":
        return {"fsdp": "fsdp2"}
    if script.has_trainer:
        return {"fsdp": "full_shard auto_wrap"}
    return {"strategy": "fsdp"} if script.has_lightning else {}


def is_sharded(script: TrainingScript) -> bool:
    """Whether each rank has only its part of the optimizer's state."""
    stage = script.values_of("deepspeed").get("zero_optimization.stage")
    has_units = any(
        name.startswith(("FSDP", "FullySharded")) for name in script.run["module_types"].values()
    )
    strategy = str(script.values_of("lightning").get("strategy"))
    return bool(stage or has_units or FsdpOptions(script).is_used or "fsdp" in strategy)

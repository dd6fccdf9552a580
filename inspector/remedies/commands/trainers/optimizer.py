"""An optimizer that takes less memory for its update, or for its state."""

from __future__ import annotations

from inspector.remedies.commands.trainers.remedy import OptionValues, TrainerRemedy
from inspector.remedies.commands.trainers.script import TrainingScript
from inspector.results.schema import TraceStorage

_TRAINERS_ADAMS = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused")
_TORCHS_ADAM, _BITSANDBYTES_ADAM = "torch.optim.AdamW", "bitsandbytes.optim.AdamW8bit"


def _trainers_option(script: TrainingScript) -> str:
    return "optimizer" if script.frontend == "axolotl" else "optim"


def _trainers_optimizer(script: TrainingScript) -> object:
    """None if the script, or DeepSpeed, makes an optimizer of its own."""
    if script.facts.get("has_own_optimizer") or "optimizer" in script.values_of("deepspeed"):
        return None
    return script.values_of("transformers").get("optim")


def _torchtunes_option(script: TrainingScript) -> str | None:
    """If it names torch's AdamW. Its line has `optimizer=` for `optimizer._component_=`."""
    name = "optimizer" if isinstance(script.value("optimizer"), str) else "optimizer._component_"
    return name if script.is_torchtune and script.value(name) == _TORCHS_ADAM else None


class FusedAdam(TrainerRemedy):
    name, phrase = "fused_optimizer", "a fused optimizer"
    excludes = frozenset({"eight_bit_optimizer"})

    def values(self) -> OptionValues:
        script = self.script
        if script.has_trainer:
            is_plain = _trainers_optimizer(script) == "adamw_torch"
            return {_trainers_option(script): "adamw_torch_fused"} if is_plain else {}
        if _torchtunes_option(script):
            return {} if script.value("optimizer.fused") else {"optimizer.fused": True}
        return script.switch("fused_optimizer", "fused_adam", "use_fused_adam")

    def share_left(self, storage: TraceStorage) -> float:
        return 0 if self.script.is_updates_scratch(storage) else 1


class StepInBackward(TrainerRemedy):
    """torchtune updates each weight as soon as it has its gradient."""

    name, phrase = "step_in_backward", "the update inside backward"
    suits_pipelines = False
    excludes = frozenset({"micro_batches"})
    extra_time_percent = 5

    def values(self) -> OptionValues:
        script = self.script
        needs_all = (
            script.value("clip_grad_norm") or script.value("gradient_accumulation_steps") != 1
        )
        return script.switch("optimizer_in_bwd") if script.is_torchtune and not needs_all else {}

    def share_left(self, storage: TraceStorage) -> float:
        return (
            0.1
            if storage["category"] == "gradient" or self.script.is_updates_scratch(storage)
            else 1
        )


class EightBitAdam(TrainerRemedy):
    name, phrase = "eight_bit_optimizer", "an 8-bit optimizer"
    package = "bitsandbytes"
    changes_results, drawback = True, 8

    def values(self) -> OptionValues:
        script = self.script
        if script.has_trainer:
            is_adam = _trainers_optimizer(script) in _TRAINERS_ADAMS
            return {_trainers_option(script): "adamw_bnb_8bit"} if is_adam else {}
        if name := _torchtunes_option(script):  # bitsandbytes has no keyword `fused`
            return {} if script.find("optimizer.fused") else {name: _BITSANDBYTES_ADAM}
        if script.find("train.micro_batch_size") and script.value("optimizer") == "AdamW":  # litgpt
            return {"optimizer": _BITSANDBYTES_ADAM}
        return script.switch("use_8bit_adam", "adam_8bit", "adam8bit", "use_8bit_optimizer")

    def share_left(self, storage: TraceStorage) -> float:
        if storage["category"] != "optimizer_state":
            return 0 if self.script.is_updates_scratch(storage) else 1
        # Trainer keeps 32 bits for embeddings.
        is_embedding = self.run["module_types"].get(storage["module"] or "") == "Embedding"
        value_bytes = 4 if is_embedding and self.script.has_trainer else 1.02
        return value_bytes / (4 if storage["dtype"] in ("float32", None) else 2)


class TrainersAdafactor(TrainerRemedy):
    name, phrase = "eight_bit_optimizer", "Adafactor in place of AdamW"
    changes_results, drawback = True, 45

    def values(self) -> OptionValues:
        is_adam = _trainers_optimizer(self.script) in _TRAINERS_ADAMS
        return {_trainers_option(self.script): "adafactor"} if is_adam else {}

    def caveat(self) -> str:
        return "Adafactor has no momentum, and may need another learning rate."

    def share_left(self, storage: TraceStorage) -> float:
        if storage["category"] == "optimizer_state":
            return 0.01
        return 0.2 if self.script.is_updates_scratch(storage) else 1

"""Training small adapters on frozen weights, with PEFT."""

from inspector.jobs.job import Job
from inspector.remedies.remedy import Code, Remedy, Section, Tried

_RANK = 16
# Checkpointing is a remedy of its own.
PREPARING = "model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)"


class Lora(Remedy):
    phrase = "LoRA"
    tried = Tried.CHANGING_RESULTS | Tried.SHRINKING_WEIGHTS
    cost, order = 230, 50
    needs_new_optimizer = True

    def applies(self) -> bool:
        is_hf = self.base.target.startswith("hf:")
        return is_hf and self.trains and "lora" not in self.base.keywords

    def change(self, job: Job) -> Job:
        return job.with_keywords(lora=_RANK)

    def is_in(self, job: Job) -> bool:
        return job.keywords.get("lora") != self.base.keywords.get("lora")

    def words(self, job: Job) -> str:
        return f"LoRA of rank {job.keywords['lora']}"

    def code(self, job: Job) -> Code:
        config = f'peft.LoraConfig(r={job.keywords["lora"]}, target_modules="all-linear")'
        line = f"model = peft.get_peft_model(model, {config})"
        preparing = [PREPARING] if "quantize" in job.keywords else []
        return {Section.AFTER_LOADING: ["import peft", *preparing, line]}

"""The weights in bfloat16, and with them the gradients and the optimizer's state."""

from inspector.jobs.job import Job, dtype_name
from inspector.remedies.remedy import Code, Remedy, Section, Tried, section_for_base_model


class Bfloat16Weights(Remedy):
    phrase = "weights in bfloat16"
    tried = Tried.CHANGING_RESULTS | Tried.SHRINKING_WEIGHTS
    cost, order = 210, 20

    def applies(self) -> bool:
        if self.structure.is_float32 is None:
            return self.base.dtype is None
        if self.base.dtype and dtype_name(self.base.dtype) == "bfloat16":
            return False  # QLoRA has raised them again
        return self.structure.is_float32 and self.structure.has_bfloat16

    def change(self, job: Job) -> Job:
        return job.changed(dtype="bfloat16", autocast=None)

    def is_in(self, job: Job) -> bool:
        return job.dtype != self.base.dtype

    def code(self, job: Job) -> Code:
        if job.keywords.get("quantize") != self.base.keywords.get("quantize"):
            return {}  # the lines that load it quantized give the dtype
        if "quantize" in job.keywords:
            return {Section.FIRST: ["# Load and quantize the model with dtype torch.bfloat16."]}
        # PEFT keeps its adapters in float32.
        return {section_for_base_model(job): ["model.to(torch.bfloat16)  # and float inputs too"]}

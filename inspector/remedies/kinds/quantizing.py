"""The linear layers' weights in four bits. Those cannot train, so training also takes LoRA."""

from inspector.jobs.job import Job, dtype_name
from inspector.remedies.kinds.lora import PREPARING, Lora
from inspector.remedies.remedy import Code, Remedy, Section, Tried


class Quantizing(Remedy):
    phrase = "weights quantized to nf4"
    tried = Tried.CHANGING_RESULTS | Tried.SHRINKING_WEIGHTS
    cost, order = 240, 40

    def applies(self) -> bool:
        return self.base.target.startswith("hf:") and self.base.keywords.get("quantize") != "nf4"

    def change(self, job: Job) -> Job:
        lora = Lora(self.base, self.structure)
        return (lora.change(job) if lora.applies() else job).with_keywords(quantize="nf4")

    def is_in(self, job: Job) -> bool:
        return job.keywords.get("quantize") != self.base.keywords.get("quantize")

    def code(self, job: Job) -> Code:
        dtype = f"torch.{dtype_name(job.dtype or 'float32')}"
        lines = [
            "import transformers",
            "four_bits = transformers.BitsAndBytesConfig(",
            f'    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype={dtype}',
            ")",
            f"keywords = dict(quantization_config=four_bits, dtype={dtype}, device_map=0)",
        ]
        code = {Section.IN_LOADING: lines}
        if "lora" in self.base.keywords and "quantize" not in self.base.keywords:
            code[Section.BEFORE_LORA] = ["import peft", PREPARING]
        return code

"""The part of the benchmark that is about generation under `watch`. The script times itself."""

from __future__ import annotations

from experiments.ratios import Row, ratio_row
from experiments.watch_cost import answer_of

_GRPO = """
import tempfile, time, torch, transformers
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from trl import GRPOConfig, GRPOTrainer

words = ["<pad>", "<eos>", *map(str, range(10))]
backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>"
)
config = transformers.AutoConfig.from_pretrained("examples/llama-8b")
with torch.device("cuda"):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
settings = GRPOConfig(
    tempfile.mkdtemp(), max_steps=2, per_device_train_batch_size=8, num_generations=4,
    max_completion_length=TOKENS, save_strategy="no", disable_tqdm=True, report_to=[],
)
lengths = []

def reward(completion_ids, **_):
    lengths.extend(map(len, completion_ids))
    return [float(row % 2) for row in range(len(completion_ids))]

trainer = GRPOTrainer(
    model, reward_funcs=reward, args=settings, processing_class=tokenizer,
    train_dataset=Dataset.from_dict({"prompt": ["1 2 3 4 5 6 7 8 " * 4] * 8}),
    peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
)
start = time.perf_counter()
trainer.train()
answer = time.perf_counter() - start
assert set(lengths) == {TOKENS}
"""


def cost_of_generating() -> list[Row]:
    long, short = (answer_of(f"TOKENS = {n}{_GRPO}", "h100", True)[0] for n in (1024, 16))
    name = "watch two steps of GRPO on Llama 8B, emulated: 1,024 new tokens against 16"
    return [ratio_row(name, [long], [short], "times as long", "<= 3")]

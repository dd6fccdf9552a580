"""What is done to a model's weights on the host takes no RAM, and keeps their values."""

import copy
import random
import re
import subprocess
import sys

import pytest
import torch
from torch import nn

from inspector.emulation.pretrained import construction, mapped_files, on_demand, placeholders
from inspector.torch_compat.calls import remove_mode
from tests.support.paths import EXAMPLES, ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="emulation needs Linux")
SHAPE = (256, 256)


def padded_shard(x):
    padded = x.new_zeros(len(x) + 8, x.shape[1])
    padded[: len(x)].copy_(x)
    return padded.chunk(2)[1].clone()


# Each gives a matrix that is large enough to be a placeholder.
PREPARATIONS = [
    lambda x: x.to(torch.float64),
    lambda x: x.bfloat16().float(),
    lambda x: x.detach().clone(),
    lambda x: x.mT.contiguous(),
    lambda x: copy.deepcopy({"weight": x})["weight"],
    lambda x: torch.empty_like(x).copy_(x),
    lambda x: torch.cat([x, x]),
    lambda x: torch._utils._flatten_dense_tensors([x, x]).view(len(x), -1),
    lambda x: nn.functional.pad(x, (0, 8)),
    lambda x: padded_shard(torch.cat([x, x])),
    lambda x: x.mul_(2),
    lambda x: x.copy_(x),
    lambda x: x.copy_(x.clone().neg_()),
]


@pytest.fixture
def stored(tmp_path):
    """It gives a tensor's values as a placeholder from a file, which is then looked out for."""

    def store(values):
        (path := tmp_path / "weights").write_bytes(values.numpy().tobytes())
        with path.open("rb") as file:
            weight = placeholders.in_file(file, 0, values.shape, values.dtype)
        on_demand.update()
        return weight

    yield store
    remove_mode(on_demand._MODE)


@pytest.mark.parametrize("seed", range(len(PREPARATIONS)))
def test_preparing_a_weight_waits_and_gives_the_usual_values(stored, seed):
    steps = [PREPARATIONS[seed], *random.Random(seed).choices(PREPARATIONS, k=3)]
    values = torch.randn(SHAPE)
    ours, expected = [stored(values)], [values]
    for step in steps:
        ours.append(step(ours[-1]))
        expected.append(step(expected[-1]))
    assert all(map(placeholders.is_placeholder, ours))
    for each, value in reversed(list(zip(ours, expected, strict=True))):
        assert torch.equal(each, value)


def test_a_blank_weight_that_is_loaded_into_is_no_longer_blank(stored):
    values, weight = torch.randn(SHAPE), placeholders.zeros(SHAPE, torch.float32)
    weight.copy_(stored(values))
    assert torch.equal(weight, values)
    assert not placeholders.pages_of(weight).is_blank


def test_a_blank_weight_overwrites_plain_memory(stored):
    _, blank = stored(torch.ones(SHAPE)), placeholders.zeros(SHAPE, torch.float32)
    assert not torch.ones(SHAPE).copy_(blank).any()


def test_a_device_block_ends_though_a_placeholder_was_made_in_it(stored):
    values = torch.ones(SHAPE)
    with torch.device("meta"):
        stored(values)
    assert torch.empty(1).is_cpu


START = f"""
import sys
sys.path.append({str(ROOT)!r})
import safetensors.torch, torch, transformers
from torch import nn
from tests.support.loading import peak_ram

LLAMA, LARGE_FILE_BYTES = {str(EXAMPLES / "llama-8b")!r}, {mapped_files.MIN_BYTES}
"""
BUILT_ON_THE_CPU = """
def small():
    torch.manual_seed(0)
    return nn.Linear(512, 512).weight.sum().item(), torch.rand(1).item()

print("small", *small())
config, before = transformers.AutoConfig.from_pretrained(LLAMA, num_hidden_layers=4), peak_ram()
model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
head = model.lm_head.weight
nn.init.trunc_normal_(head, std=0.02)
first, second = (layer.self_attn.k_proj.weight for layer in model.model.layers[-2:])
print("initial", first.std().item(), (first - second).std().item())
model.to("cuda", torch.bfloat16)
print("built", peak_ram() - before)
"""
MAPPED_BY_THE_PROGRAM = """
layer = torch.nn.Linear(2**14, 2**15, device="cuda")
weights = {"layer.weight": layer.weight.detach(), "steps": torch.tensor([7])}
safetensors.torch.save_file(weights, "weights.safetensors")
torch.save({"model": weights}, "weights.pt")
assert (before := peak_ram()) < 2**31
for weights in (
    safetensors.torch.load_file("weights.safetensors"),
    safetensors.torch.load_file("weights.safetensors", device="cuda"),
    torch.load("weights.pt", "cpu", mmap=True)["model"],
):
    permuted = weights["layer.weight"].view(32, 2, -1).transpose(0, 1).reshape(2**15, -1)
    permuted.to(torch.bfloat16).to("cuda")
    assert weights["steps"].item() == 7
print("mapped", peak_ram() - before)

data = torch.zeros(LARGE_FILE_BYTES // 4)
data[5] = 3
safetensors.torch.save_file({"features": data}, "data.safetensors")
features = safetensors.torch.load_file("data.safetensors")["features"]
print("data", features[:2**15].cuda().sum().item())
"""
GATHERED_TO_BE_SAVED = """
from torch.distributed import fsdp

config = transformers.Qwen3MoeConfig(num_hidden_layers=1, vocab_size=8)
with torch.device("cuda"):
    model = transformers.AutoModelForCausalLM.from_config(config)
sharded, before = fsdp.FullyShardedDataParallel(model, use_orig_params=True), peak_ram()
to_host = fsdp.FullStateDictConfig(offload_to_cpu=True, rank0_only=True)
with sharded.state_dict_type(sharded, fsdp.StateDictType.FULL_STATE_DICT, to_host):
    weights = sharded.state_dict()
gathered = {name: torch.empty_like(each, device="cuda").cpu() for name, each in weights.items()}
model.save_pretrained("saved", state_dict=gathered)
print("gathered", peak_ram() - before)
"""
BEFORE_FSDP = """
model = transformers.AutoModelForCausalLM.from_pretrained(
    LLAMA, num_hidden_layers=1, dtype=torch.bfloat16
)
arguments = transformers.TrainingArguments(
    "out", fsdp=True, fsdp_config={"version": 2}, bf16=True, max_steps=1, save_strategy="no"
)
ids = torch.arange(8)
data = [dict(input_ids=ids, labels=ids)] * 64
trainer = transformers.Trainer(model, arguments, train_dataset=data)
before = peak_ram()
trainer.train()
print("cast", peak_ram() - before)
"""


def figures(tmp_path, command, code):
    """The numbers that a script prints, by the word before them."""
    (script := tmp_path / "script.py").write_text(START + code)
    line = [sys.executable, "-m", "inspector", *command, script]
    printed = subprocess.check_output(line, cwd=tmp_path, text=True)
    found = re.findall(r"^([a-z]+) ([-+\d.e ]+)$", printed, re.MULTILINE)
    return {name: [float(each) for each in numbers.split()] for name, numbers in found}


@pytest.mark.slow
@pytest.mark.starts_emulation
def test_a_checkpoint_that_the_program_maps_and_a_model_from_a_constructor(tmp_path):
    code = MAPPED_BY_THE_PROGRAM + BUILT_ON_THE_CPU
    seen = figures(tmp_path, ["emulate", "--gpu", "h100", "--", sys.executable], code)
    assert seen["mapped"][0] < 2**29  # of 2 GiB, and its copies
    assert seen["data"] == [3]
    assert seen["built"][0] < construction.MAX_REAL_BYTES + 2**30  # of 7 GiB
    assert seen["initial"] == pytest.approx([0.02, 0.02 * 2**0.5], rel=0.01)
    torch.manual_seed(0)
    usual = [nn.Linear(512, 512).weight.sum().item(), torch.rand(1).item()]
    assert seen["small"] == pytest.approx(usual, abs=1e-4)


@pytest.mark.slow
@pytest.mark.starts_emulation
def test_a_model_that_is_cast_up_for_fsdp_and_one_that_is_gathered_to_be_saved(tmp_path):
    command = ["watch", "--gpu", "h100", "--ranks", "8", "--steps", "all"]
    seen = figures(tmp_path, command, BEFORE_FSDP + GATHERED_TO_BE_SAVED)
    assert seen["cast"][0] < 1.5 * 2**30  # of 4.7 GiB
    assert seen["gathered"][0] < 2**30  # of 2.3 GiB

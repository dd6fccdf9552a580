"""ZeRO as one of four ranks. `make test-deepspeed` installs DeepSpeed apart, and runs these."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

import inspector

pytestmark = [
    pytest.mark.starts_emulation,
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed"),
]

WEIGHTS = 8 * 512 * 512
SCRIPT = """
import sys, torch, deepspeed
from torch import nn

deepspeed.init_distributed()
model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(8)))
groups = [{"params": model[:4].parameters()}, {"params": model[4:].parameters(), "lr": 0.1}]
zero = {"stage": int(sys.argv[1]), "reduce_bucket_size": 2**19, "allgather_bucket_size": 2**19}
config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": zero, "bf16": {"enabled": True}}
engine, *_ = deepspeed.initialize(model=model, config=config, optimizer=torch.optim.AdamW(groups))
for _ in range(4):
    engine.backward(engine(torch.ones(8, 512, dtype=torch.bfloat16, device="cuda")).sum())
    engine.step()
    print(f"[{torch.cuda.max_memory_allocated()}]", file=open("counters", "a"))
"""


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_stage(tmp_path, stage):
    (tmp_path / "train.py").write_text(SCRIPT)
    flags = "--steps", "3", "--gpu", "h100", "--ranks", "4", "--rank", "1", "--out", "out"
    flags += "--writable", "."  # the script writes its own counters
    command = [sys.executable, "-m", "inspector", "watch", *flags, "train.py", str(stage)]
    subprocess.run(command, cwd=tmp_path, check=True)
    run, counters = inspector.load(tmp_path / "out"), (tmp_path / "counters").read_text().split()
    # Each of its steps calls the optimizer once for each group.
    assert len(run.steps) == len(counters) == 3 and run.leaks.empty
    assert [run.peak_bytes] == json.loads(counters[-1])
    end = run.timeline.iloc[-1]
    in_bfloat16, master = 2 * WEIGHTS // (4 if stage == 3 else 1), 4 * WEIGHTS // 4
    assert (end["parameter"], end["optimizer_state"]) == (in_bfloat16 + master, 2 * master)
    assert run.timeline["communication"].max() >= 2 * 2**19


def test_its_own_fused_adam_needs_no_compiler(tmp_path):
    own = 'config=config | {"optimizer": {"type": "AdamW"}}, model_parameters=groups'
    script = SCRIPT.replace("config=config, optimizer=torch.optim.AdamW(groups)", own)
    (tmp_path / "train.py").write_text(script)
    flags = "--steps", "3", "--gpu", "h100", "--ranks", "4", "--out", "out"
    command = [sys.executable, "-m", "inspector", "watch", *flags, "train.py", "2"]
    subprocess.run(command, cwd=tmp_path, check=True, env=os.environ | {"CUDA_HOME": "/none"})
    end = inspector.load(tmp_path / "out").timeline.iloc[-1]
    assert end["optimizer_state"] == 2 * 4 * WEIGHTS // 4 + 512  # and a block for its overflow flag


def test_its_launcher_with_two_nodes(tmp_path):
    script = SCRIPT.replace("sys.argv[1]", "sys.argv[-1]")
    (tmp_path / "train.py").write_text("import sys; print('saw', sys.argv[1:])" + script)
    (tmp_path / "hostfile").write_text("first slots=2\nsecond slots=2\n")
    # Its console script, which `pip install --target` leaves off the PATH.
    (tmp_path / "launch.py").write_text("from deepspeed.launcher.runner import main\nmain()")

    def watch(*line):
        words = [
            sys.executable,
            "-m",
            "inspector",
            "watch",
            "--steps",
            "3",
            "--gpu",
            "h100",
            "--json",
            *line,
        ]
        done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), done.stderr

    launcher = sys.executable, "launch.py", "--hostfile", "hostfile"
    run, said = watch("--rank", "3", *launcher, "train.py", "3")
    played, _ = watch("--ranks", "4", "--gpu-count", "2", "--rank", "3", "train.py", "3")
    assert "saw ['--local_rank=1', '3']" in said and run["environment"]["ranks"] == 4
    assert run["peak_bytes"] == played["peak_bytes"]


FROM_PRETRAINED = """
import deepspeed, transformers
from transformers.integrations import HfDeepSpeedConfig

deepspeed.init_distributed()
kept = HfDeepSpeedConfig({"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}})
model = transformers.LlamaForCausalLM.from_pretrained("model")
print("shard of", model.lm_head.weight.ds_tensor.numel())
"""


def test_from_pretrained_needs_no_weights_for_a_model_that_is_built_in_shards(tmp_path):
    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "pad_token_id": 3}
    config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 2, **sizes}
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    (tmp_path / "load.py").write_text(FROM_PRETRAINED)
    flags = "--steps", "3", "--gpu", "h100", "--ranks", "4"
    command = [sys.executable, "-m", "inspector", "watch", *flags, "load.py"]
    done = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True)
    assert f"shard of {512 * 64 // 4}\n" in done.stdout


def test_a_pipeline_module(tmp_path):
    source = """
import itertools, torch, deepspeed
from torch import nn

deepspeed.init_distributed()
layers = [nn.Linear(512, 512, bias=False) for _ in range(8)]
model = deepspeed.pipe.PipelineModule(layers, num_stages=2, loss_fn=nn.MSELoss())
config = {"train_micro_batch_size_per_gpu": 8, "gradient_accumulation_steps": 4}
optimizer = torch.optim.AdamW(model.parameters())
engine, *_ = deepspeed.initialize(model=model, config=config, optimizer=optimizer)
for _ in range(4):
    engine.train_batch(itertools.repeat((torch.ones(8, 512), torch.ones(8, 512))))
"""
    (tmp_path / "train.py").write_text(source)
    flags = "--steps", "3", "--gpu", "h100", "--ranks", "4", "--out", "out"
    command = [sys.executable, "-m", "inspector", "watch", *flags, "train.py"]
    subprocess.run(command, cwd=tmp_path, check=True)
    ranks = inspector.load(tmp_path / "out").ranks
    assert (list(ranks["rank"]), list(ranks["stage"])) == ([0, 2], [0, 1])
    assert list(ranks["optimizer_state"]) == [2 * 4 * WEIGHTS // 2] * 2

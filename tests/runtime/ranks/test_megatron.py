"""Megatron Core on its own layers. It is skipped unless megatron-core is installed."""

import importlib.util
import subprocess
import sys

import pytest

import inspector

pytestmark = [pytest.mark.slow, pytest.mark.starts_emulation]

WIDTH, WORDS, LENGTH, EXPERTS = 256, 1024, 128, 4
SCRIPT = f"""
import functools, itertools, os, torch
from megatron.core import dist_checkpointing, parallel_state as ranks, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.distributed import finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import moe_utils

moe_utils.te_general_gemm = None  # 0.16 forgets it, without Transformer Engine
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
ranks.initialize_model_parallel(pipeline_model_parallel_size=2, expert_model_parallel_size=2)
tensor_parallel.model_parallel_cuda_manual_seed(0)
config = TransformerConfig(
    num_layers=2, hidden_size={WIDTH}, num_attention_heads=4, add_bias_linear=False, bf16=True,
    params_dtype=torch.bfloat16, pipeline_dtype=torch.bfloat16, pipeline_model_parallel_size=2,
    num_moe_experts={EXPERTS}, expert_model_parallel_size=2, moe_token_dispatcher_type="alltoall",
    deallocate_pipeline_outputs=True, finalize_model_grads_func=finalize_model_grads,
)
gpt = GPTModel(
    config, get_gpt_layer_local_spec({EXPERTS}), {WORDS}, {LENGTH}, position_embedding_type="rope",
    pre_process=ranks.is_pipeline_first_stage(), post_process=ranks.is_pipeline_last_stage(),
).cuda()
sharded = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
model = DistributedDataParallel(config, sharded, Float16Module(config, gpt))
settings = OptimizerConfig(lr=1e-4, bf16=True, use_distributed_optimizer=True)
optimizer = get_megatron_optimizer(settings, [model])

def forward(batches, model):
    tokens = next(batches).cuda()
    return model(tokens, None, None, labels=tokens), lambda losses: (losses.mean(), {{}})

batches = itertools.repeat(torch.randint({WORDS}, (2, {LENGTH})))
for _ in range(2):
    model.zero_grad_buffer()
    get_forward_backward_func()(
        forward_step_func=forward, data_iterator=batches, model=model, num_microbatches=2,
        seq_length={LENGTH}, micro_batch_size=2,
    )
    optimizer.step()
os.makedirs("saved", exist_ok=True)
dist_checkpointing.save(gpt.sharded_state_dict(), "saved")
"""


@pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core")
def test_a_pipeline_with_experts_and_the_distributed_optimizer(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # its small fusions are slow to compile
    guarded = "if __name__ == '__main__':" + SCRIPT.replace("\n", "\n    ")  # saving spawns
    (tmp_path / "train.py").write_text(guarded)
    flags = "--gpu", "h100", "--ranks", "4", "--out", "out"
    command = [sys.executable, "-m", "inspector", "watch", *flags, "train.py"]
    subprocess.run(command, cwd=tmp_path, check=True)
    stages = inspector.load(tmp_path / "out").ranks.drop_duplicates("stage")
    shared = WORDS * WIDTH + 4 * WIDTH**2 + EXPERTS * WIDTH  # and the norms
    experts = EXPERTS // 2 * 8 * WIDTH**2
    assert list(stages["stage"]) == [0, 1]
    for state in stages["optimizer_state"]:
        assert state == pytest.approx(8 * (shared / 2 + experts), rel=0.01)
    assert (stages["gradient"] >= 4 * (shared + experts)).all()


def test_megatron_lm_needs_no_nvcc(tmp_path):
    (package := tmp_path / "megatron" / "legacy").mkdir(parents=True)
    (package / "fused_kernels.py").write_text("def load(args): raise FileNotFoundError('nvcc')")
    source = "from megatron.legacy import fused_kernels; fused_kernels.load(None)"
    command = [sys.executable, "-m", "inspector", "emulate", "--gpu", "h100", "--", sys.executable]
    subprocess.run([*command, "-c", source], cwd=tmp_path, check=True)

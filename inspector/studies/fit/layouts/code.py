"""A layout as flags of `fit`, as settings of torchtitan, or as lines of plain PyTorch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from inspector.jobs.job import Job, dtype_name
from inspector.jobs.layout import SCHEDULES, Layout, layout_of, options_of, sizes_in
from inspector.remedies.edits import for_each
from inspector.studies.fit.job import JobOutcome
from inspector.studies.fit.layouts.candidate import uses_ddp, uses_fsdp
from inspector.studies.fit.layouts.costs import ModelFacts

# By `model_type`, the models of transformers that torchtitan has too.
_TORCHTITANS = {"llama", "qwen3", "qwen3_moe", "deepseek_v3", "gpt_oss"}
_TORCHTITAN_DTYPES = {"float32", "bfloat16"}


def flags_of(job: Job) -> list[str]:
    """In place of `--shard auto`, they run this layout."""
    flags = ["--shard", str(job.shard)]
    flags += ["--batch", str(job.keywords["batch"])] if "batch" in job.keywords else []
    flags += ["--accumulate", str(job.accumulate)] if job.accumulate > 1 else []
    flags += ["--schedule", job.schedule] if job.schedule else []
    for name, value in job.shard_keywords.items():
        flags += ["--shard-set", f"{name}={str(value).lower()}"]
    return flags


def code_for(job: Job, facts: ModelFacts, trial: JobOutcome) -> str:
    layout = layout_of(job)
    assert layout
    cuts = trial.stage.cuts if trial.stage else [0, len(facts.blocks)]
    is_titans = facts.model_type in _TORCHTITANS and "lora" not in job.keywords
    if is_titans and job.target.startswith("hf:"):
        dtype = (trial.record and trial.record["dtype"]) or "float32"
        return "\n".join(_for_torchtitan(job, layout, facts.length, dtype, cuts))
    return "\n".join(_for_plain_torch(job, layout, facts, cuts))


def _checkpointed(job: Job, cuts: Sequence[int]) -> list[int]:
    count = job.shard_keywords.get("checkpoint", 0)
    stages = itertools.starmap(range, itertools.pairwise(cuts))
    return [block for stage in stages for block in (stage if count is True else stage[:count])]


def _for_torchtitan(
    job: Job, layout: Layout, length: int, dtype: str, cuts: Sequence[int]
) -> list[str]:
    options, batch = job.shard_keywords, job.keywords["batch"]
    degrees = {
        "data_parallel_replicate": layout.ddp,
        "data_parallel_shard": layout.fsdp * layout.ep,  # its experts borrow these ranks
        "tensor_parallel": layout.tp,
        "context_parallel": layout.cp,
        "expert_parallel": layout.ep,
        "pipeline_parallel": layout.pp,
    }
    flags = [f"parallelism.{name}_degree {size}" for name, size in degrees.items() if size > 1]
    if not options.get("reshard_after_forward", not options.get("no_sync")):
        flags.append("parallelism.fsdp_reshard_after_forward never")
    if job.schedule:
        name = SCHEDULES[job.schedule][0].removeprefix("Schedule")
        flags.append(f"parallelism.pipeline_parallel_schedule {name}")
        flags.append(f"parallelism.pipeline_parallel_microbatch_size {batch}")
    flags += [
        f"training.seq_len {length}",
        f"training.local_batch_size {batch * job.accumulate if job.schedule else batch}",
        f"training.global_batch_size {batch * job.accumulate * layout.batches}",
        "training.disable_cuda_graphs",
        *(["training.enable_cpu_offload"] if options.get("offload") else []),
    ]
    computed = dtype_name(options.get("param_dtype") or job.autocast or dtype)
    if {dtype, computed} <= _TORCHTITAN_DTYPES:
        flags += [f"training.dtype {dtype}", f"training.mixed_precision_param {computed}"]
    checkpointed = len(_checkpointed(job, cuts))
    differences = {
        "It checkpoints all blocks or none.": 0 < checkpointed < cuts[-1],
        "It reduces the gradients in each micro-batch.": _defers_reducing(job, layout),
        f"It makes its own cuts. Ours are before the layers {[*cuts[1:-1]]}.": layout.pp > 1,
    }
    return [
        "# Layout 1 as flags of torchtitan 0.3. Its model and its loss are its own, so its figures",
        "# can differ. To see them: inspector fit --gpu NAME -- torchrun ...",
        *(f"# {text}" for text, applies in differences.items() if applies),
        *(f"--{flag} \\" for flag in flags),
        f"activation-checkpoint:{'full' if checkpointed else 'none'}",
    ]


def _for_plain_torch(job: Job, layout: Layout, facts: ModelFacts, cuts: Sequence[int]) -> list[str]:
    options, checkpointed = job.shard_keywords, _checkpointed(job, cuts)
    is_sharded = uses_fsdp(layout) or "fsdp" in sizes_in(str(job.shard))
    sizes = {key: size for key, size in layout._asdict().items() if size > 1}
    if is_sharded:  # FSDP keeps the replicas of split weights, as shards of one rank
        sizes = {key: size for key, size in layout._asdict().items() if key in {*sizes, "fsdp"}}
    shape = f"{(*sizes.values(),)}, mesh_dim_names={(*sizes,)}".replace("'", '"')
    lines = [
        "# Layout 1 in plain PyTorch, on each of torchrun's ranks, before the optimizer is made.",
        *(["from functools import partial"] if checkpointed else []),
        "import torch",
        *(["from torch.distributed import fsdp"] if is_sharded else []),
        *(["from torch.utils.checkpoint import checkpoint"] if checkpointed else []),
        *([f'mesh = torch.distributed.init_device_mesh("cuda", {shape})'] if sizes else []),
    ]
    if checkpointed:
        lines += ["model.config.use_cache = False"] if job.keywords.get("use_cache") else []
        lines += for_each(
            [facts.blocks[at] for at in checkpointed],
            lambda it: f"{it}.forward = partial(checkpoint, {it}.forward, use_reentrant=False)",
        )
    lines += _left_to_the_user(job, layout, [facts.blocks[at] for at in cuts[1:-1]])
    if is_sharded and layout.ep * layout.cp == 1:
        mesh = 'mesh["ddp", "fsdp"]' if layout.ddp > 1 else 'mesh["fsdp"]'
        call = f"fsdp.fully_shard({{}}, mesh={mesh}{_fsdp_keywords(job)})".format
        lines += [*for_each(facts.blocks, call), call("model")]
    elif is_sharded or layout.cp > 1:
        how = "shard" if layout.fsdp > 1 else "replicate"
        lines.append(f"# The ranks of cp and ep {how} the other weights too.")
    elif uses_ddp(layout):
        given = "".join(f", {name}={options[name]!r}" for name in options_of("ddp", options))
        lines += [
            "model = torch.nn.parallel.DistributedDataParallel(",
            f'    model.cuda(), process_group=mesh.get_group("ddp"){given}',
            ")",
        ]
    if job.accumulate > 1 and layout.pp == 1:
        is_wrapped = uses_ddp(layout) and not is_sharded
        without = ", all but the last under model.no_sync()" if is_wrapped else ""
        lines.append(f"# Run {job.accumulate} micro-batches for each optimizer step{without}.")
    if is_sharded and _defers_reducing(job, layout):
        lines += [
            "# Before each one, call model.set_requires_gradient_sync(is_last) and",
            "# model.set_reshard_after_backward(is_last).",
        ]
    return lines


def _defers_reducing(job: Job, layout: Layout) -> bool:
    """Whether the gradients are reduced once in a step, other than by a pipeline's schedule."""
    is_once = job.shard_keywords.get("no_sync", layout.fsdp == 1 and layout.batches > 1)
    return bool(is_once) and job.accumulate > 1 and layout.pp == 1


def _left_to_the_user(job: Job, layout: Layout, stage_starts: Sequence[str]) -> list[str]:
    """These depend on the model's own code, so no short lines would be exact."""
    extras = "".join(
        f", with {name}"
        for name in options_of("tp", job.shard_keywords)
        if job.shard_keywords[name]
    )
    hints = {
        "pp": f"Begin new stages at {[*stage_starts]}, and go on with this rank's.\n"
        f"# Run them with torch.distributed.pipelining.{SCHEDULES[job.schedule or '1f1b'][0]}"
        f'(..., n_microbatches={job.accumulate}) on mesh["pp"].',
        "tp": f'Split the linear layers with parallelize_module(model, mesh["tp"], plan){extras}.',
        "ep": 'Split the experts over mesh["ep"], and send the tokens with all_to_all_single.',
        "cp": 'Run forward and backward inside context_parallel(mesh["cp"], ...).',
    }
    return [f"# {hint}" for key, hint in hints.items() if getattr(layout, key) > 1]


def _fsdp_keywords(job: Job) -> str:
    options, keywords = job.shard_keywords, []
    if "reshard_after_forward" in options or options.get("no_sync") or job.schedule:
        keywords.append(f"reshard_after_forward={options.get('reshard_after_forward', False)}")
    names = [name for name in ("param_dtype", "reduce_dtype") if options.get(name)]
    if dtypes := ", ".join(f"{name}=torch.{dtype_name(options[name])}" for name in names):
        keywords.append(f"mp_policy=fsdp.MixedPrecisionPolicy({dtypes})")
    if options.get("offload"):
        keywords.append("offload_policy=fsdp.CPUOffloadPolicy()")
    return "".join(f", {each}" for each in keywords)

"""A layout as torchtitan's flags."""

import itertools
import shlex

from inspector.jobs.job import Job
from inspector.studies.fit.job import JobOutcome
from inspector.studies.fit.layouts.code import code_for
from inspector.studies.fit.layouts.costs import ModelFacts

FACTS = ModelFacts("Llama", "llama", ["layers.0", "layers.1"], 8, [1, 2], 4096, 4, 4)


def flags(shard, ranks, **fields):
    job = Job("hf:llama", {"batch": 2}, ranks=ranks, shard=shard, accumulate=8, **fields)
    words = shlex.split(code_for(job, FACTS, JobOutcome(True, 0)).replace("\\\n", ""), True)
    return {a.partition(".")[2]: b for a, b in itertools.pairwise(words)}, words[-1]


def test_a_pipelines_local_batch_is_all_its_micro_batches():
    given, last = flags("fsdp=4,tp=2,pp=2", 16, schedule="interleaved")
    assert given["pipeline_parallel_schedule"] == "Interleaved1F1B"
    sizes = "pipeline_parallel_microbatch_size", "local_batch_size", "global_batch_size"
    assert [given[name] for name in sizes] == ["2", "16", "64"]
    assert last == "activation-checkpoint:none"


def test_its_experts_are_among_the_shards_and_it_checkpoints_no_less_than_we_did():
    given, last = flags("ddp=2,fsdp=2,ep=4", 16, shard_keywords={"checkpoint": 1})
    assert (given["data_parallel_shard_degree"], given["expert_parallel_degree"]) == ("8", "4")
    assert (given["local_batch_size"], given["global_batch_size"]) == ("2", "256")
    assert last == "activation-checkpoint:full"

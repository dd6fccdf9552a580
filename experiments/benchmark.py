"""What each command costs in time and memory. Run it on an idle machine.

Every figure is a ratio within this run, or a size. Memory is measured in a new process each time.
Given names of `PARTS`, it measures only those, and replaces their rows.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
import multiprocessing
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

import pandas as pd
import psutil
import torch
import transformers
from torch import nn
from torch.distributed._tools.mem_tracker import MemTracker

import inspector
from experiments.command_cost import cost_of_fitting_a_command
from experiments.common import RESULTS, write_table
from experiments.generation_cost import cost_of_generating
from experiments.gpu_table_cost import cost_of_all_gpus
from experiments.ratios import Row, ratio_row, row
from experiments.sandbox_cost import cost_of_the_sandbox
from experiments.watch_cost import a_million_calls, cost_of_watching, growth_of_watching
from inspector.engines.inspect.capture.builder import MAX_NODES
from tests.support import browser, models, oracle
from tests.support.models import Lambda, gpt2_small
from tests.support.steps import minimum_budget

ROUNDS = 5
_CORES = psutil.Process().cpu_affinity()

Run = Callable[[], object]


def seconds(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def in_turns(
    subject: str, step: Run, runs: dict[str, tuple[Run, str]]
) -> tuple[list[Row], list[float]]:
    """Each run and its target, in plain steps; and the plain steps' seconds.

    Taking turns spreads any drift of the machine over all of them.
    """
    plain: list[float] = []
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(ROUNDS):
        step()  # as in training, the timed step finds the heap that another step has left
        plain.append(seconds(step))
        for name, (run, _) in runs.items():
            times[name].append(seconds(run))
    rows = [ratio_row(f"{subject}: {n}", times[n], plain, "plain steps", runs[n][1]) for n in runs]
    return rows, plain


def cost_in_steps() -> list[Row]:
    model, args, kwargs = gpt2_small()
    node_seconds = []

    def step() -> None:
        model(*args, **kwargs).loss.backward()
        model.zero_grad(set_to_none=True)

    def timed_inspection() -> None:
        nodes = inspector.inspect(model, args, kwargs).nodes
        node_seconds.append((nodes["time_fwd_ms"].sum() + nodes["time_bwd_ms"].sum()) / 1000)

    def tracked() -> None:
        tracker = MemTracker()
        tracker.track_external(model)
        with tracker:
            step()

    def profiled() -> None:
        cpu = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=cpu, profile_memory=True) as session:
            step()
        session.key_averages()

    runs = {
        "inspect, memory only": (
            lambda: inspector.inspect(model, args, kwargs, timing=False),
            "<= 1.0",
        ),
        "inspect, with timing": (timed_inspection, "<= 3"),
        "audit": (lambda: inspector.audit(model, args, kwargs), "<= 5"),
        "MemTracker": (tracked, ""),
        "torch.profiler with memory": (profiled, ""),
    }
    rows, plain = in_turns("GPT-2 small", step, runs)
    return [
        *rows,
        ratio_row(
            "GPT-2 small: sum of node times", node_seconds, plain, "plain steps", "0.85 to 1.15"
        ),
    ]


def cost_of_tracking() -> list[Row]:
    model, args, kwargs = gpt2_small()
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        model(*args, **kwargs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def tracked() -> None:
        with inspector.track(model, optimizer) as run:
            step()
        repr(run)

    def with_mem_tracker() -> None:
        tracker = MemTracker()
        tracker.track_external(model, optimizer)
        with tracker:
            step()

    runs = {"track": (tracked, "<= 1.3"), "MemTracker": (with_mem_tracker, "")}
    return in_turns("GPT-2 small with AdamW", step, runs)[0]


def chain_of(nodes: int) -> tuple[nn.Module, torch.Tensor]:
    blocks = [nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(nodes // 2)]
    return Lambda(lambda m, x: m.blocks(x), blocks=nn.Sequential(*blocks)), torch.randn(4, 16)


def growth_with_nodes() -> list[Row]:
    def chain(nodes: int) -> float:
        built = chain_of(nodes)
        return seconds(lambda: inspector.inspect(*built, timing=False))

    few, many = zip(*((chain(2_000), chain(20_000)) for _ in range(3)), strict=True)
    return [
        ratio_row("20,000 nodes against 2,000", list(many), list(few), "times as long", "<= 15")
    ]


def residual_stack(layers: int) -> tuple[nn.Module, tuple[Any, ...], dict[str, Any]]:
    def block() -> nn.Module:
        mlp = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
        return Lambda(lambda m, x: x + m.mlp(m.norm(x)), norm=nn.LayerNorm(16), mlp=mlp)

    return nn.Sequential(*(block() for _ in range(layers))), (torch.randn(512, 16),), {}


def narrow_t5(layers: int) -> tuple[nn.Module, tuple[Any, ...], dict[str, Any]]:
    """Its blocks share the encoder's output, a mask and a position bias."""
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_heads": 2, "vocab_size": 64}
    config = transformers.T5Config(num_layers=layers, decoder_start_token_id=0, **sizes)
    tokens = torch.randint(64, (4, 64))
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    return transformers.T5ForConditionalGeneration(config).train(), (), inputs


def command_seconds(built: Any, folder: str) -> tuple[int, dict[str, float]]:
    """Its nodes, and the times. `plan` and `report` start from the file, as their commands do."""
    path, start = f"{folder}/profile.json", time.perf_counter()
    profile = inspector.inspect(*built)
    times = {"inspect, with timing": time.perf_counter() - start}
    profile.save(path)
    budget = (minimum_budget(profile) + profile.peak_bytes) // 2
    times["plan"] = seconds(lambda: inspector.plan(path, budget))
    times["report, with the planner's curve"] = seconds(
        lambda: inspector.write_report(path, f"{folder}/report.html", frontier=True)
    )
    return len(profile.nodes), times


def growth_of_commands() -> list[Row]:
    rows = []
    for name, build, few, many in (
        ("Residual blocks", residual_stack, 200, 2_000),
        ("T5", narrow_t5, 4, 47),
    ):
        with tempfile.TemporaryDirectory() as folder:
            command_seconds(build(1), folder)  # for the imports
            rounds = [[command_seconds(build(n), folder) for n in (many, few)] for _ in range(3)]
        (most, commands), (fewest, _) = rounds[0]
        for command in commands:
            tops, bottoms = (
                [times[command] for _, times in side] for side in zip(*rounds, strict=True)
            )
            measure = f"{name}, {most:,} nodes against {fewest:,}: {command}"
            rows.append(ratio_row(measure, tops, bottoms, "times as long", "<= 15"))
    return rows


def refusal_past_the_limit() -> list[Row]:
    passed = 0.0

    def endless(model: nn.Module, x: torch.Tensor) -> None:
        nonlocal passed
        for calls in itertools.count():
            if calls == MAX_NODES:
                passed = time.perf_counter()
            x = model.layer(x)

    start = time.perf_counter()
    with contextlib.suppress(inspector.InspectorError):
        inspector.inspect(Lambda(endless, layer=nn.Linear(4, 4)), torch.ones(4))
    waited, name = time.perf_counter() - passed, f"Refusing a forward past {MAX_NODES:,} calls"
    return [
        row(f"{name}: after the last", waited, "seconds", "< 10"),
        row(f"{name}: after the last", waited / (passed - start), "of the time to reach it"),
    ]


# Each is timed until the browser has painted its result.
_ACTIONS = """async () => {
    const actions = [
        () => byId("fold").click(),
        () => byId("icicle").emit("plotly_icicleclick", { points: [{ id: "1" }] }),
        () => byId("timeline").emit("plotly_click", { points: [{ pointIndex: 100 }] }),
        () => document.querySelectorAll("#saved th button")[5].click(),
        () => byId("resident").click(),
        () => Object.assign(byId("search"), { value: "tanh" }).dispatchEvent(new Event("input")),
    ];
    const times = [];
    for (const action of actions) {
        const start = performance.now();
        action();
        await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
        times.push((performance.now() - start) / 1000);
    }
    return times;
}"""


def cost_of_a_report() -> list[Row]:
    loads: dict[int, list[float]] = {20: [], 20_000: []}
    slowest = []
    with tempfile.TemporaryDirectory() as folder, browser.chromium() as chromium:
        pages = {nodes: Path(folder, f"{nodes}.html") for nodes in loads}
        for nodes, path in pages.items():
            inspector.write_report(inspector.inspect(*chain_of(nodes), timing=False), path)
        size = pages[20_000].stat().st_size
        for _, (nodes, path) in itertools.product(range(ROUNDS), pages.items()):
            with browser.opened(chromium, path) as page:
                loads[nodes].append(page.evaluate("performance.now()") / 1000)
                slowest += [max(page.evaluate(_ACTIONS))] if nodes == 20_000 else []
    name, unit = "A report of 20,000 nodes", "openings of a report of 20"
    return [
        row(f"{name}: its file", size / 2**20, "MiB"),
        ratio_row(f"{name}: opening it", loads[20_000], loads[20], unit, "<= 3"),
        ratio_row(f"{name}: its slowest click", slowest, loads[20], unit, "<= 0.5"),
        row(f"{name}: its slowest click", statistics.median(slowest), "seconds", "", slowest),
    ]


def highest_rss(run: Run) -> int:
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        run()
    finally:
        done.set()
        sampler.join()
    return max(samples)


def encoder_memory() -> list[Row]:
    built = models.encoder(batch=22, layers=12)
    before = psutil.Process().memory_info().rss
    growth = highest_rss(lambda: inspector.inspect(*built)) - before
    truth = oracle.step(*built)
    return [
        row("12-layer encoder: its step holds", truth.held_bytes / 2**30, "GiB"),
        row(
            "12-layer encoder: growth of the process in inspect",
            growth / truth.peak_bytes,
            "of the step's peak",
            "<= 0.33",
        ),
    ]


def llama_7b(layers: int) -> tuple[float, int]:
    with torch.device("meta"):
        config = transformers.LlamaConfig(num_hidden_layers=layers, use_cache=False)
        model = transformers.LlamaForCausalLM(config).train()
    tokens = torch.randint(config.vocab_size, (1, 512))
    inputs = {"input_ids": tokens, "labels": tokens}
    start = time.perf_counter()
    rss = highest_rss(lambda: inspector.inspect(model, (), inputs, device="cpu", timing=False))
    return time.perf_counter() - start, rss


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()


def llama_on_meta() -> list[Row]:
    (few, _), (many, rss) = in_new_process(llama_7b, 2), in_new_process(llama_7b, 32)
    return [
        row("Llama-7B on meta: the whole process", rss / 2**30, "GiB", "< 4"),
        row("Llama-7B on meta: 32 layers against 2", many / few, "times as long", "<= 2"),
    ]


# The emulated runtime alone, without the part that follows values: the least that a step can cost.
_BARE_RUNTIME = """
from inspector.emulation import Runtime, choose_gpu, compiled_runtime
Runtime(compiled_runtime()).configure(choose_gpu("h100", None))
"""
_BARE_RANK = f"""{_BARE_RUNTIME}
import os, runpy, sys, torch
from torch.testing._internal.distributed.fake_pg import FakeStore
os.environ["LOCAL_RANK"] = "0"
torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=64)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
_BARE_STEP = f"""{_BARE_RUNTIME}
import torch, transformers
config = transformers.AutoConfig.from_pretrained("examples/llama-8b", use_cache=False)
with torch.device("cuda"):
    model = transformers.LlamaForCausalLM(config).train()
    tokens = torch.zeros(2, 256, dtype=torch.long)
model(input_ids=tokens, labels=tokens).loss.backward()
"""


def whole_process(*arguments: str, status: int = 0, cores: int | None = None) -> tuple[float, int]:
    """Its seconds, and the most memory that it and the processes that it started had together."""
    start = time.perf_counter()
    pinned = ["taskset", "-c", ",".join(map(str, _CORES[:cores]))] if cores else []
    command = [*pinned, sys.executable, *arguments]
    process = psutil.Popen(command, cwd=RESULTS.parent, stdout=DEVNULL)
    highest = 0
    for sample in itertools.takewhile(lambda _: process.poll() is None, itertools.count()):
        with contextlib.suppress(psutil.NoSuchProcess):
            highest = max(highest, process.memory_info().rss)
            # Forks share pages. Counting each page once is slow, so it is done twice a second.
            if sample % 50 == 0 and (children := process.children(recursive=True)):
                shares = (each.memory_full_info().pss for each in (process, *children))
                highest = max(highest, sum(shares))
        time.sleep(0.01)
    if process.returncode != status:
        raise RuntimeError(f"{arguments} failed")
    return time.perf_counter() - start, highest


def against_a_bare_script(
    name: str,
    bare: Sequence[str],
    command: Sequence[str],
    unit: str,
    most: tuple[float, float],
    rounds: int = 3,
    cores: int | None = None,
) -> list[Row]:
    """`most` has the targets for the ratio of the times, and for the GiB."""
    ours = ("-m", "inspector", *command)
    pairs = [(whole_process("-c", *bare), whole_process(*ours, cores=cores)) for _ in range(rounds)]
    plain, times = ([each[0] for each in side] for side in zip(*pairs, strict=True))
    memory = max(pair[1][1] for pair in pairs) / 2**30
    return [
        ratio_row(name, times, plain, unit, f"<= {most[0]}"),
        row(f"{name}: the whole process", memory, "GiB", f"<= {most[1]}"),
    ]


def cost_of_emulation() -> list[Row]:
    whole_process("-c", _BARE_RUNTIME)  # it compiles the runtime, once for a machine
    name, command = (
        "run Llama 8B on an emulated H100",
        ("run", "hf:examples/llama-8b", "--gpu", "h100"),
    )
    return against_a_bare_script(
        name, [_BARE_STEP], command, "scripts of a bare step", (2, 1.5), ROUNDS
    )


# For each line of its input, it takes a step and prints the CPU's seconds.
_STEPS_ON_REQUEST = """
import contextlib, sys, time, torch, transformers
from inspector import emulation
config = transformers.AutoConfig.from_pretrained("examples/llama-8b", use_cache=False)
with torch.device("cuda"):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    tokens = torch.zeros(1, 256, dtype=torch.long)
optimizer = torch.optim.AdamW(model.parameters())
for request in sys.stdin:
    start = time.process_time()
    with emulation.untimed() if request.strip() == "untimed" else contextlib.nullcontext():
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(time.process_time() - start, flush=True)
"""


def cost_of_an_emulated_step() -> list[Row]:
    def started(*arguments: str) -> psutil.Popen:
        pipes = {"stdin": PIPE, "stdout": PIPE, "text": True}
        return psutil.Popen([sys.executable, *arguments], cwd=RESULTS.parent, **pipes)

    def step(process: psutil.Popen, request: str = "") -> float:
        print(request, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    emulate = ("-m", "inspector", "emulate", "--gpu", "h200", "--", sys.executable)
    bare_h200 = _BARE_RUNTIME.replace("h100", "h200")  # an H100 has no room for AdamW
    name = "A step of Llama 8B at 256 tokens on an emulated H200"
    with (
        started("-c", bare_h200 + _STEPS_ON_REQUEST) as bare,
        started(*emulate, "-c", _STEPS_ON_REQUEST) as ours,
    ):
        rounds = [(step(bare), step(ours, "untimed"), step(ours)) for _ in range(27)][2:]
    plain, untimed, timed = map(list, zip(*rounds, strict=True))
    return [
        ratio_row(name, timed, plain, "steps on the bare runtime", "<= 2"),
        ratio_row(f"{name}, with its time estimated", timed, untimed, "untimed steps", "<= 1.15"),
    ]


_RANKS_SCRIPT = ("examples/fsdp_llama.py", "examples/llama-70b", "--seq", "8192", "--steps", "2")


def cost_of_a_rank() -> list[Row]:
    script = _RANKS_SCRIPT
    command = ("watch", "--gpu", "h100", "--ranks", "64", "--steps", "3", *script)
    name = "watch Llama 70B with FSDP2, as one of 64 emulated H100s"
    return against_a_bare_script(name, [_BARE_RANK, *script], command, "bare scripts", (2, 2))


def cost_of_a_search() -> list[Row]:
    job = "hf:examples/llama-70b --gpu h100 --dtype bfloat16 --ranks 64 --seq 8192"
    command = ("fit", *job.split(), "--global-batch", "256", "--shard", "auto")
    name = "fit Llama 70B with --shard auto on 64 emulated H100s, on two cores"
    bare = [_BARE_RANK, *_RANKS_SCRIPT]
    return against_a_bare_script(name, bare, command, "bare scripts", (20, 4), cores=2)


def cost_of_a_thousand_ranks() -> list[Row]:
    job = "hf:examples/llama-405b --gpu h100 --dtype bfloat16 --ranks 1024 --seq 8192"
    layout = "--shard fsdp=8,tp=8,pp=16 --batch 1 --accumulate 16 --shard-set checkpoint=true"
    options = "--shard-set sequence_parallel=true --shard-set loss_parallel=true"
    command = ("-m", "inspector", "fit", *f"{job} {layout} {options}".split())
    elapsed, memory = whole_process(*command, cores=2)
    name = "fit Llama 405B with fsdp=8,tp=8,pp=16 on 1,024 emulated H100s, on two cores"
    return [
        row(name, elapsed, "seconds"),
        row(f"{name}: all processes", memory / 2**30, "GiB", "<= 4"),
    ]


_BARE_TRAINING = f"""{_BARE_RUNTIME}
import torch, transformers
config = transformers.AutoConfig.from_pretrained("examples/llama-8b", use_cache=False)
with torch.device("cuda"):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    tokens = torch.zeros(1, 1024, dtype=torch.long)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for _ in range(3):
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def cost_of_a_verdict() -> list[Row]:
    job = "hf:examples/llama-8b --gpu h100 --dtype bfloat16 --batch 1 --seq 1024"
    command = ("fit", *job.split(), "--optimizer", "adamw-fused")
    name = "fit Llama 8B on an emulated H100, with its largest batch"
    return against_a_bare_script(
        name, [_BARE_TRAINING], command, "scripts of three bare steps", (4, 2)
    )


def cost_of_remedies() -> list[Row]:
    job = "hf:examples/llama-8b --gpu a100-80gb --dtype bfloat16 --batch 4 --seq 4096"
    command = ("-m", "inspector", "fit", *job.split())
    rounds = [[whole_process(*command, status=1, cores=n) for n in (2, 1)] for _ in range(3)]
    two, one = ([seconds for seconds, _ in side] for side in zip(*rounds, strict=True))
    name = "fit Llama 8B on an emulated A100, with its remedies, on two cores"
    return [
        ratio_row(name, two, one, "runs on one core", "<= 0.6"),
        row(name, statistics.median(two), "seconds", "", two),
        row(f"{name}: all processes", max(pair[0][1] for pair in rounds) / 2**30, "GiB"),
    ]


def cost_of_planning() -> list[Row]:
    config = transformers.LlamaConfig(
        hidden_size=512, intermediate_size=1376, num_attention_heads=8, vocab_size=4096
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).train()
    tokens = torch.randint(config.vocab_size, (8, 256))
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    start = time.perf_counter()
    profile = inspector.inspect(model, (), inputs, device="cpu")
    inspecting, least, planning = time.perf_counter() - start, minimum_budget(profile), []
    with tempfile.TemporaryDirectory() as folder:
        profile.save(f"{folder}/profile.json")
        for budget in range(least, profile.peak_bytes, (profile.peak_bytes - least) // 8):
            start = time.perf_counter()
            inspector.plan(f"{folder}/profile.json", budget)
            planning.append(time.perf_counter() - start)
    name = "32-layer Llama: the slowest plan from a saved profile"
    return [
        row(name, max(planning), "seconds", "< 10"),
        row(name, max(planning) / inspecting, "inspections"),
    ]


PARTS: dict[str, Callable[[], list[Row]]] = {
    "encoder": lambda: in_new_process(encoder_memory),
    "meta": llama_on_meta,
    "emulation": cost_of_emulation,
    "emulated-step": cost_of_an_emulated_step,
    "rank": cost_of_a_rank,
    "search": cost_of_a_search,
    "405b": cost_of_a_thousand_ranks,
    "fit": cost_of_a_verdict,
    "remedies": cost_of_remedies,
    "command": cost_of_fitting_a_command,
    "gpus": cost_of_all_gpus,
    "steps": cost_in_steps,
    "track": cost_of_tracking,
    "nodes": growth_with_nodes,
    "commands": growth_of_commands,
    "refusal": lambda: in_new_process(refusal_past_the_limit),
    "planning": cost_of_planning,
    "report": cost_of_a_report,
    "watch": cost_of_watching,
    "watch-memory": growth_of_watching,
    "watch-million": a_million_calls,
    "generation": cost_of_generating,
    "sandbox": cost_of_the_sandbox,
}


def main() -> None:
    earlier = pd.read_csv(RESULTS / "benchmark.csv").drop(columns=["torch", "device"])
    rows = earlier.to_dict("records") if sys.argv[1:] else []
    for name in sys.argv[1:] or PARTS:
        rows = list(
            {(each["measure"], each["unit"]): each for each in rows + PARTS[name]()}.values()
        )
        write_table("benchmark", rows)


if __name__ == "__main__":
    main()

"""torchrun's and DeepSpeed's launchers start one played rank, and open no port.

Accelerate, TRL, torchtune and others launch through these two, often inside their own process.
"""

from __future__ import annotations

import argparse
import base64
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from inspector import emulation
from inspector.jobs.launching import other_ranks
from inspector.jobs.launching.following import Following
from inspector.jobs.launching.launch import LOCAL_RANK, NODE, Launch, torchrun_variables
from inspector.jobs.placement import MAX_RANKS, Placement
from inspector.patching import Function, replace_on_import

_DEEPSPEED_NODE = "deepspeed.launcher.launch"  # what DeepSpeed runs on each node


def install(following: Following) -> None:
    def on_agent(_: Function, config: Any, entrypoint: Any, args: list[Any], **__: Any) -> Any:
        return _play_agent(following, config, entrypoint, args)

    def on_deepspeed(original: Function, *args: Any, **kwargs: Any) -> Any:
        return _kept_local(following, original(*args, **kwargs), original.__globals__)

    def on_cloud(*_: Any) -> None:
        following.refuse(
            "Accelerate's file would start the job on SageMaker or a TPU pod, so it was not run. "
            "Give a file with compute_environment: LOCAL_MACHINE."
        )

    replace_on_import(
        {
            "accelerate.commands.launch:_validate_launch_command": _with_gpus_for_all,
            "accelerate.commands.launch:sagemaker_launcher": on_cloud,
            "accelerate.commands.launch:tpu_pod_launcher": on_cloud,
            "torch.distributed.launcher.api:launch_agent": on_agent,
            "accelerate.utils.other:is_port_in_use": lambda *_, **__: False,
            "deepspeed.launcher.runner:parse_args": on_deepspeed,
            "deepspeed.launcher.runner:parse_inclusion_exclusion": _with_included_gpus,
        }
    )
    if _DEEPSPEED_NODE in sys.orig_argv[:4]:
        _play_deepspeed_node(following, sys.orig_argv[sys.orig_argv.index(_DEEPSPEED_NODE) + 1 :])


def place(following: Following, nodes: int, per_node: int) -> Placement:
    """The rank to play of those that a launcher would start."""
    ranks, rank = nodes * per_node, following.rank or 0
    if not 1 <= ranks <= MAX_RANKS:
        following.refuse(
            f"The command starts {ranks} ranks. From 1 to {MAX_RANKS:,} can be played."
        )
    if following.ranks not in (None, ranks):
        following.refuse(
            f"The command's launcher starts {ranks} ranks, and --ranks says {following.ranks}. "
            "Leave --ranks out, or change the launcher's number."
        )
    if rank >= ranks:
        following.refuse(f"There is no rank {rank}: the command starts the ranks 0 to {ranks - 1}.")
    if emulation.emulated_gpu() and per_node > emulation.MAX_GPUS:
        following.refuse(
            f"The command starts {per_node} ranks on a node, which has up to {emulation.MAX_GPUS} "
            "emulated GPUs. Give the launcher more nodes."
        )
    has_real_gpu = not emulation.emulated_gpu() and os.path.exists("/dev/nvidiactl")
    return Placement(rank, ranks, 1 if has_real_gpu else per_node)


def _rank_variables(placement: Placement) -> dict[str, str]:
    return torchrun_variables(placement) | emulation.with_at_least(placement.per_node)


def _play_agent(following: Following, config: Any, entrypoint: Any, args: list[Any]) -> Any:
    """In place of torchrun's agent. An elastic job has the most to hold on its fewest nodes."""
    placement = place(following, config.min_nodes, config.nproc_per_node)
    port = config.rdzv_endpoint.rpartition(":")[2]
    own = {"MASTER_PORT": port} if port.isdecimal() and int(port) else {}
    if getattr(entrypoint, "__name__", "") == "run_script_path":  # --run-path
        entrypoint = sys.executable
    if not isinstance(entrypoint, str):
        following.refuse(
            "The program gives elastic_launch a function, which cannot be played. Put that "
            "function in a script, and start it with torchrun."
        )
    arguments = [str(word).replace("${local_rank}", LOCAL_RANK) for word in args]
    launch = Launch.here([entrypoint, *arguments], _rank_variables(placement) | own)
    words, variables = launch.of(placement)
    try:
        status = _run(words, variables | other_ranks.start(following, placement, launch))
    finally:
        other_ranks.end()
    if status:
        raise SystemExit(status)
    return {}


def _run(words: Sequence[str], variables: Mapping[str, str]) -> int:
    """A shell's status. After Ctrl-C the rank gets the time to report."""
    with subprocess.Popen(words, env=variables) as process:
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            status = process.wait()
        finally:
            signal.signal(signal.SIGINT, handler)
    return status if status >= 0 else 128 - status


def _with_gpus_for_all(original: Function, args: Any) -> Any:
    """Without a file, Accelerate starts --num_processes ranks only if it finds several GPUs."""
    args, file, *rest = original(args)
    if file is None and emulation.emulated_gpu() and args.num_processes > 1:
        args.multi_gpu = True
    args.machine_rank = args.machine_rank or 0
    return args, file, *rest


def _kept_local(following: Following, args: Any, runner: Mapping[str, Any]) -> Any:
    """DeepSpeed's flags, changed so that it starts only this node, and dials no other."""
    if args.autotuning:
        following.refuse("DeepSpeed's --autotuning starts many jobs. Leave it out, and watch one.")
    if len(runner["fetch_hostfile"](args.hostfile) or ()) > 1 or args.force_multi:
        args.no_local_rank |= args.launcher.lower() != "pdsh"  # the others pass no --local_rank
        for folder in runner["DEEPSPEED_ENVIRONMENT_PATHS"]:
            if (path := Path(folder, runner["DEEPSPEED_ENVIRONMENT_NAME"])).is_file():
                lines = (line.partition("=") for line in path.read_text().splitlines())
                os.environ.update({name.strip(): value for name, _, value in lines if value})
    args.no_ssh, args.node_rank, args.master_addr, args.launcher = True, 0, "127.0.0.1", "pdsh"
    return args


def _with_included_gpus(original: Function, pool: dict[str, int], include: str, *rest: str) -> Any:
    """`--include localhost:4,5` is for a machine that has those GPUs."""
    if ":" in include and list(pool) == ["localhost"] and emulation.emulated_gpu():
        pool = {"localhost": emulation.MAX_GPUS}
    return original(pool, include, *rest)


def _play_deepspeed_node(following: Following, arguments: list[str]) -> None:
    """Become the played rank, in place of the process that would start a node's ranks."""
    parser = argparse.ArgumentParser(_DEEPSPEED_NODE)
    for name in "world_info master_addr master_port node_rank save_pid log_level".split():
        parser.add_argument(f"--{name}")
    for name in ("enable_each_rank_log", "bind_core_list"):
        parser.add_argument(f"--{name}")
    for name in "module no_python no_local_rank bind_cores_to_rank quiet".split():
        parser.add_argument(f"--{name}", action="store_true")
    parser.add_argument("script")
    parser.add_argument("rest", nargs=argparse.REMAINDER)
    given, _ = parser.parse_known_args(arguments)
    gpus = [len(ids) for ids in json.loads(base64.urlsafe_b64decode(given.world_info)).values()]
    if len(set(gpus)) > 1:
        following.refuse(
            "DeepSpeed's nodes have different numbers of GPUs, which cannot be played. Leave the "
            f"launcher out, and give --ranks {sum(gpus)}."
        )
    placement = place(following, len(gpus), gpus[0])
    python = [] if given.no_python else [sys.executable, "-u", *["-m"] * given.module]
    own = {
        "MASTER_PORT": given.master_port or "29500",
        "CROSS_RANK": NODE,
        "CROSS_SIZE": str(placement.ranks // placement.per_node),
        "LOCAL_SIZE": str(placement.per_node),
    }
    flag = [] if given.no_local_rank else [f"--local_rank={LOCAL_RANK}"]
    line = [*python, given.script, *flag, *given.rest]
    launch = Launch.here(line, _rank_variables(placement) | own)
    words, variables = launch.of(placement)
    os.execvpe(words[0], words, variables | other_ranks.start(following, placement, launch))

"""Slurm, played: an allocation is a set of variables, and `srun` becomes one of its tasks."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from inspector import emulation
from inspector.jobs.launching.following import playing_variables
from inspector.jobs.launching.launch import LOCAL_RANK, NODE, RANK
from inspector.jobs.placement import MAX_RANKS, Placement
from inspector.results.errors import InspectorError

Options = dict[str, str]
ANY_TASK = {"SLURM_PROCID": RANK, "SLURM_LOCALID": LOCAL_RANK, "SLURM_NODEID": NODE}
_HOST = "localhost"  # every node's name, so that no script dials another machine
_SCRIPT = "INSPECTOR_BATCH_SCRIPT"
_SHORT = {"N": "nodes", "n": "ntasks", "G": "gpus", "c": "cpus-per-task", "J": "job-name"}
_SHORT |= {"D": "chdir", "a": "array"}
_SHORT_FLAGS = "EhHIkKlOQsuvVXZ"
_NAMING = ("job-name", "wrap", "partition", "output", "error", "comment")  # may say python
_FLAGS = """contiguous disable-status exact exclusive hold ignore-pbs immediate kill-on-bad-exit
label multi-prog nice overcommit overlap
oversubscribe parsable preserve-env propagate pty quiet quit-on-interrupt reboot requeue spread-job
test-only unbuffered use-min-nodes verbose version container-writable container-remap-root
container-mount-home get-user-env x11""".split()


def parse(program: str, words: Sequence[str]) -> tuple[Options, list[str]]:
    """The options of `srun` or `sbatch` by their long names, and the command after them."""
    options, rest = {}, list(words)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        if word.startswith("--"):
            name, has_value, value = word[2:].partition("=")
            name = name.replace("_", "-")
            is_flag = name in _FLAGS or (program, name) == ("sbatch", "wait")
            is_flag |= name.startswith("no-") or "".join(rest[:1]).startswith(("--", "python"))
            is_flag &= name not in _NAMING
        else:
            name, has_value, value = _SHORT.get(word[1:2], word[1:2]), word[2:], word[2:]
            is_flag = word[1:2] in _SHORT_FLAGS or (program, name) == ("sbatch", "W")
        options[name] = value if has_value or is_flag or not rest else rest.pop(0)
    return options, rest


def directives(script: Path) -> Options:
    """A batch script's #SBATCH lines. As for Slurm, they end at its first command."""
    if b"\r\n" in script.read_bytes()[:1024]:
        raise InspectorError(
            f"{script} has Windows line ends, which a shell takes as part of each command. Save "
            f"it with Unix ones, as with: dos2unix {shlex.quote(str(script))}"
        )
    options: Options = {}
    for line in map(str.strip, script.read_text("utf-8-sig", "replace").splitlines()):
        if line.startswith("#SBATCH"):
            try:
                words = shlex.split(line.removeprefix("#SBATCH"), comments=True)
            except ValueError as error:
                raise InspectorError(f"Cannot read {line!r} in {script}: {error}.") from error
            options |= parse("sbatch", words)[0]
        elif line and not line.startswith("#"):
            break
    return options and options | {"script": str(script.absolute())}


def allocation(options: Options, outer: Mapping[str, str]) -> dict[str, str]:
    """The variables of a job with these options, or of a step inside the `outer` one."""

    def number(name: str, variable: str = "") -> int:
        text = options.get(name) or outer.get(variable) or "0"
        if not (found := re.fullmatch(r"(?:[\w.-]+:)*(\d+)(-\d+)?", text)):
            raise InspectorError(f"Slurm's --{name} is {text!r}. Give it a number.")
        return int(found[1])

    gres = re.search(r"\bgpu(?::[\w.-]+?)??(?::(\d+))?(?:,|$)", options.get("gres", ""))
    gpus = int(gres[1] or 1) if gres else number("gpus-per-node")
    asked = number("ntasks") or number("ntasks-per-gpu") * number("gpus")
    per_node = number("ntasks-per-node") or number("tasks-per-node")
    per_node = per_node or number("ntasks-per-gpu") * (gpus or number("", "SLURM_GPUS_ON_NODE"))
    nodes = number("nodes") or (-(-asked // per_node) if asked and per_node else 0)
    nodes = nodes or min(number("nodes", "SLURM_NNODES") or 1, asked or MAX_RANKS)
    per_node = per_node or (0 if asked else number("ntasks-per-node", "SLURM_NTASKS_PER_NODE"))
    tasks = asked or nodes * per_node or number("ntasks", "SLURM_NTASKS") or nodes
    if tasks > MAX_RANKS:
        raise InspectorError(
            f"Slurm would start {tasks:,} tasks. Up to {MAX_RANKS:,} can be played."
        )
    on_node = -(-tasks // nodes)
    gpus = gpus or number("gpus") // nodes or number("gpus-per-task") * on_node
    listed = ",".join(map(str, range(min(gpus, emulation.MAX_GPUS))))
    gpus = gpus or number("", "SLURM_GPUS_ON_NODE") or emulation.emulated_count()
    facts = {
        "JOB_ID JOBID": 1,
        "JOB_NAME": options.get("job-name") or outer.get("SLURM_JOB_NAME", "job"),
        "JOB_NODELIST NODELIST": _HOST,
        "JOB_NUM_NODES NNODES": nodes,
        "TASKS_PER_NODE": f"{on_node}(x{nodes})" if nodes > 1 else on_node,
        "NTASKS NPROCS": tasks if asked or per_node or "SLURM_NTASKS" in outer else None,
        "NTASKS_PER_NODE": per_node or None,
        "GPUS_ON_NODE GPUS_PER_NODE": gpus or None,
        "GPUS": number("gpus") or None,
        "JOB_GPUS": listed or None,
        "CPUS_ON_NODE": (number("cpus-per-task", "SLURM_CPUS_PER_TASK") or 1) * on_node,
        "CPUS_PER_TASK": number("cpus-per-task") or None,
        "SUBMIT_DIR": outer.get("SLURM_SUBMIT_DIR", os.getcwd()),
        "PROCID LOCALID NODEID": 0,
        "ARRAY_TASK_ID": (re.findall(r"\d+", options.get("array", "")) or [None])[0],
    }
    variables = {
        f"SLURM_{name}": str(value)
        for names, value in facts.items()
        for name in names.split()
        if value is not None
    }
    variables |= {"SLURMD_NODENAME": _HOST} | emulation.with_at_least(gpus)
    if listed and emulation.emulated_gpu():
        variables["CUDA_VISIBLE_DEVICES"] = listed
    return variables | ({_SCRIPT: options["script"]} if "script" in options else {})


def task(options: Options, wanted_rank: int) -> dict[str, str]:
    """The variables of the task that `srun` becomes. A launcher in it places its own ranks."""
    variables = allocation(options, os.environ)
    nodes = int(variables["SLURM_NNODES"])
    tasks = int(variables.get("SLURM_NTASKS", nodes))
    placement = Placement(wanted_rank if wanted_rank < tasks else 0, tasks, -(-tasks // nodes))
    facts = {
        "PROCID": placement.rank,
        "LOCALID": placement.local_rank,
        "NODEID": placement.rank // placement.per_node,
        "NTASKS": tasks,
        "STEP_ID": 0,
        "STEP_NUM_TASKS": tasks,
        "STEP_NUM_NODES": nodes,
        "STEP_NODELIST": _HOST,
        "LAUNCH_NODE_IPADDR": "127.0.0.1",
    }
    variables |= {f"SLURM_{name}": str(value) for name, value in facts.items()}
    gpus = max(placement.per_node, int(variables.get("SLURM_GPUS_ON_NODE", 0)))
    variables |= emulation.with_at_least(gpus)
    return variables | (playing_variables(placement) if tasks > 1 else {})


def scontrol(arguments: Sequence[str]) -> str:
    """Its answers to the two questions that batch scripts ask. It changes nothing."""
    subject = "".join(arguments[1:2]) if "show" in arguments[:1] else ""
    if subject.startswith("hostname"):
        return f"{_HOST}\n" * int(os.environ.get("SLURM_NNODES", 1))
    facts = {"JobId": 1, "Command": os.environ.get(_SCRIPT, ""), "WorkDir": os.getcwd()}
    return "".join(f"   {k}={v}\n" for k, v in facts.items()) if subject.startswith("job") else ""

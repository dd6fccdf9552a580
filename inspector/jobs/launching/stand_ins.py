"""Programs that stand first on a watched command's PATH. They play a cluster, or refuse by name."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from inspector import emulation
from inspector.jobs.launching import nvidia_smi, other_ranks, slurm
from inspector.jobs.launching.following import Following, placement_in
from inspector.jobs.launching.launch import Launch
from inspector.results.errors import InspectorError
from inspector.sandbox.commands import STARTS_ELSEWHERE, starts_elsewhere

FOLDER = "INSPECTOR_STAND_INS"  # inherit.c reads it
_SILENT = ("module", "squeue", "sinfo")
_INSIDE = "Watch the line that it would start, on this machine"
_REMEDIES = {
    "mpirun mpiexec": "Leave it out, and give Inspector --ranks N",
    "docker podman singularity apptainer enroot": f"{_INSIDE} or with Inspector in the container",
    "salloc": "Give its options to srun or sbatch, which are played",
    "srun sbatch": "It is played only in a trial run, so add --gpu NAME or --steps N",
}


def make(folder: Path, also_absent: bool) -> dict[str, str]:
    """Write them, and give the variables by which they are found, apart from PATH.

    Libraries look for such programs, so only a shell gets those that are absent.
    """
    names = [name for name in (*STARTS_ELSEWHERE, "scontrol") if also_absent or shutil.which(name)]
    if also_absent:
        names += [*_SILENT, *["nvidia-smi"] * bool(emulation.emulated_gpu())]
    folder.mkdir()
    shell = shutil.which("bash") or "/bin/sh"  # dash would drop the functions below
    for name in names:
        words = shlex.join([sys.executable, "-P", "-m", __name__, name])
        (folder / name).write_text(f'#!{shell}\nexec {words} "$@"\n')
        (folder / name).chmod(0o700)
    # Bash finds an exported function even after a script, or /etc/profile, has replaced PATH.
    functions = {
        f"BASH_FUNC_{n}%%": f'() {{ {shlex.quote(str(folder / n))} "$@"; }}' for n in names
    }
    return {FOLDER: str(folder)} | {k: v for k, v in functions.items() if k not in os.environ}


def interpreter_of(script: Path) -> list[str]:
    """The words that run a shell script, which need not be executable."""
    with script.open("rb") as file:
        first = file.readline(256).decode("utf-8-sig", "replace")
    if first.startswith("#!"):
        return first[2:].split()
    return [sys.executable if script.suffix == ".py" else "bash"]


def _stand_in(following: Following | None, name: str, arguments: list[str]) -> None:
    if name in _SILENT:
        return
    if name == "nvidia-smi":
        sys.stdout.writelines(f"{line}\n" for line in nvidia_smi.answer(arguments).splitlines())
    elif name == "scontrol":
        print(slurm.scontrol(arguments), end="")
    elif not starts_elsewhere(name, arguments):
        path = [each for each in os.get_exec_path() if each != os.environ.get(FOLDER)]
        _become([name, *arguments], {"PATH": os.pathsep.join(path), FOLDER: ""})
    elif following is None:  # training has begun, and this is a hook of its own
        print(f"inspector: skipped {name}, which would start something.", file=sys.stderr)
    elif name in ("srun", "sbatch") and following.is_trial:
        _play_slurm(name, arguments, following)
    else:
        remedy = next((text for key, text in _REMEDIES.items() if name in key.split()), _INSIDE)
        raise InspectorError(
            f"The command calls {name}, which would start something that Inspector can neither "
            f"see nor hold back, so it was not run. {remedy}."
        )


def _play_slurm(name: str, arguments: list[str], following: Following) -> NoReturn:
    options, words = slurm.parse(name, arguments)
    if "wrap" in options:
        words = ["sh", "-c", options["wrap"]]
    elif name == "sbatch":
        if not words:
            words = [f"{os.environ[FOLDER]}/{os.getpid()}.sh"]
            Path(words[0]).write_bytes(sys.stdin.buffer.read())
        if not (script := Path(words[0])).is_file():
            raise InspectorError(f"sbatch has no script {script}. Check the path.")
        options = slurm.directives(script) | options
        words = [*interpreter_of(script), str(script.absolute()), *words[1:]]
    if not words or ":" in words[:1] or "multi-prog" in options:
        raise InspectorError(f"{name} is played only with one program. Name the one that trains.")
    rank = following.rank or 0
    variables = slurm.task(options, rank) if name == "srun" else slurm.allocation(options, {})
    pairs = (each.partition("=") for each in options.get("export", "").split(","))
    exported = {key: value for key, has_value, value in pairs if has_value}
    if os.path.isdir(options.get("chdir", "")):
        os.chdir(options["chdir"])
    # One task for each node is a launcher, unless it is a plain script.
    is_plain = "".join(words[1:2]).endswith(".py") and "python" in words[0]
    if (placement := placement_in(variables)) and (placement.per_node > 1 or is_plain):
        launch = Launch.here(_runnable(words), variables | slurm.ANY_TASK | exported)
        variables |= other_ranks.start(following, placement, launch)
    _become(words, variables | exported)


def _runnable(words: list[str]) -> list[str]:
    """srun also looks for its program in the working folder."""
    if os.path.isfile(words[0]) and not shutil.which(words[0]):
        return [*interpreter_of(Path(words[0])), *words]
    return words


def _become(words: list[str], variables: Mapping[str, str]) -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would too
    os.environ.update(variables)
    words = _runnable(words)
    try:
        os.execvp(words[0], words)
    except OSError as error:
        raise InspectorError(f"Cannot run {words[0]}: {error.strerror}. Check its name.") from error


def main() -> None:
    following = Following.inherited()
    try:
        _stand_in(following, sys.argv[1], sys.argv[2:])
    except InspectorError as error:
        following.refuse(str(error)) if following else sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

"""Guards that stand first on the PATH, and skip a command that would change something elsewhere.

Each runs this file as a program, so it imports nothing of Inspector's.
"""

import os
import re
import shlex
import shutil
import signal
import sys

STARTS_ELSEWHERE = (
    *"srun sbatch salloc scancel qsub bsub ssh pdsh mpirun mpiexec kubectl sky".split(),
    *"docker podman singularity apptainer enroot".split(),
)
_GUARDED = ("scp", "rsync", "rclone", "aws", "gsutil", "gcloud", "git", "curl", *STARTS_ELSEWHERE)
# What git, scp and rsync ask of ssh. Their own guards have seen to the direction.
_TRANSFERS = re.compile(
    r" (git-(upload|receive)-pack|git-lfs-\w+|rsync --server|scp -\w|sftp$|-G )"
)
_CHANGES = {"rm", "mv", "rb", "delete", "deletefile", "purge", "move", "put-object"}
_COPIES = {"cp", "sync", "rsync", "copy", "copyto", "moveto"}
_CURL_SENDS = re.compile(
    r" -[aBfgijJkLnNOqRsSvZ#0-6]*([dFT]|X ?(P|DEL))| --(data|form|json|upload|request (P|DEL))"
)


def make_guards(folder: str, hosts: list[str]) -> None:
    """Write a guard for each installed command, so that a search for one finds the truth."""
    os.makedirs(folder)
    for real in filter(None, map(shutil.which, _GUARDED)):
        with open(guard := f"{folder}/{os.path.basename(real)}", "w") as file:
            words = [sys.executable, "-IS", __file__, " ".join(hosts), real]
            file.write(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
        os.chmod(guard, 0o700)


def starts_elsewhere(name: str, arguments: list[str]) -> bool:
    if name == "ssh" and _TRANSFERS.search(f" {' '.join(arguments)}"):
        return False
    return name in STARTS_ELSEWHERE and arguments not in (["--version"], ["-V"])


def sends(name: str, arguments: list[str]) -> bool:
    """Whether a command would change something elsewhere. Downloads and listings do not."""
    if name in STARTS_ELSEWHERE:
        return starts_elsewhere(name, arguments)
    operands = [word for word in arguments if not word.startswith("-")]
    if name in ("git", "curl"):
        is_push = name == "git" and "push" in operands[:3] and "stash" not in operands[:3]
        return is_push or (name == "curl" and bool(_CURL_SENDS.search(f" {' '.join(arguments)}")))
    if name not in ("scp", "rsync") and not _COPIES.intersection(operands[:3]):
        return bool(_CHANGES.intersection(operands[:3]))
    # An option's value can come after the destination, so what stands before it counts too.
    remote = [index for index, word in enumerate(operands) if re.match(r"[\w.@+-]+:", word)]
    sources = operands[: remote[-1]] if remote else []
    return len(remote) > 1 or remote == [len(operands) - 1] or any(map(os.path.lexists, sources))


if __name__ == "__main__":
    _, _hosts, _real, *_arguments = sys.argv
    _named = {host for word in _arguments for host in re.findall(r"[\w.-]+(?::\d+)?", word)}
    if sends(os.path.basename(_real), _arguments) and _named.isdisjoint(_hosts.split()):
        print(f"inspector: skipped {os.path.basename(_real)}, which would send.", file=sys.stderr)
    else:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would too
        os.execv(_real, [_real, *_arguments])

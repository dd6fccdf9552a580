"""A user's folders, and running Inspector in them with proof of what changed."""

import hashlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from inspector.sandbox import cache_folder
from tests.support import machines
from tests.support.paths import ROOT

ENFORCING = [machines.NAMESPACES, machines.LANDLOCK]
EMULATE = ["emulate", "--gpu", "t4"]
needs_machines = [
    pytest.mark.starts_emulation,
    pytest.mark.skipif(not machines.can_pretend(), reason="needs user namespaces and Landlock"),
]


class User:
    """Has a working folder, a home with the caches, a temporary folder and one more."""

    def __init__(self, root, machine):
        self.root, self.machine, self.disks = root, machine, []
        self.work, self.home, self.outside = root / "my work, 1", root / "home", root / "outside"
        self.cache = self.home / ".cache/inspector"
        for folder in (self.work, self.outside, self.cache, root / "tmp"):
            folder.mkdir(parents=True)
        for runtime in cache_folder().glob("cuda-*"):  # compiling it takes seconds
            (self.cache / runtime.name).symlink_to(runtime)
        is_kept = lambda name: not name.startswith(("XDG_", "HF_", "TORCH", "TRITON"))  # noqa: E731
        self.variables = {name: os.environ[name] for name in filter(is_kept, os.environ)} | {
            "HOME": str(self.home),
            "TMPDIR": str(root / "tmp"),
            "OUTSIDE": str(self.outside),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")])),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "no_proxy": "127.0.0.1",
        }

    def has(self, files):
        for name, content in files.items():
            (path := self.work / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(content))

    def start(self, *command, **variables):
        return subprocess.Popen(
            machines.on(self.machine, *command, disks=self.disks),
            cwd=self.work,
            env=self.variables | variables,
            text=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        )

    def run(self, *command, status=0, **variables):
        """The result's `changed` names each file or folder that is new, different or gone."""
        before = self.state()
        with self.start(*command, **variables) as process:
            done = subprocess.CompletedProcess(command, None, *process.communicate())
        assert process.returncode == status, done.stdout + done.stderr
        done.changed = self.changes_since(before)
        return done

    def inspector(self, *arguments, **options):
        return self.run("python", "-m", "inspector", *arguments, **options)

    def emulate(self, source, *flags, **options):
        code = textwrap.dedent(source)
        return self.inspector(*EMULATE, *flags, "--", "python", "-c", code, **options)

    def state(self):
        """Of all but Inspector's own cache."""
        state = {}
        for folder, subfolders, names in os.walk(self.root):
            subfolders[:] = [each for each in subfolders if Path(folder, each) != self.cache]
            for path in (Path(folder, name) for name in [*subfolders, *names]):
                base = self.work if self.work in path.parents else self.root
                state[str(path.relative_to(base))] = _fingerprint(path)
        return state

    def changes_since(self, before):
        after = self.state()
        return {name for name in before | after if before.get(name) != after.get(name)}


def _fingerprint(path):
    status = path.lstat()
    if path.is_symlink() or not path.is_file():
        return status.st_mode, path.is_symlink() and os.readlink(path)
    with path.open("rb") as file:  # a large file is known by its beginning, size and time
        digest = hashlib.sha256(file.read(2**22)).digest()
    return status.st_mode, status.st_size, status.st_mtime_ns, digest


def held_folder(done):
    """Where the last line says that the changes are."""
    return Path(done.stderr.rstrip("\n").rpartition("what was written is in ")[2])

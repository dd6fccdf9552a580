"""The environment in which a command's processes are followed, and start nothing elsewhere."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from inspector import emulation, sandbox
from inspector.jobs.launching import stand_ins
from inspector.jobs.launching.following import Following

_SOURCE = Path(__file__).with_name("inherit.c")


def inherited_variables(following: Following, guards: bool, is_shell: bool) -> dict[str, str]:
    """With `guards`, this also writes the stand-ins."""
    first, variables = {"PYTHONPATH": sandbox.STARTUP}, following.variables()
    if emulation.emulated_gpu():
        first["LD_LIBRARY_PATH"] = str(emulation.compiled_runtime())
    if library := _library():
        first["LD_PRELOAD"] = library
    variables |= {f"INSPECTOR_FIRST_{name}": folder for name, folder in first.items()}
    if guards:
        variables |= stand_ins.make(folder := Path(following.folder, "bin"), also_absent=is_shell)
        first["PATH"] = str(folder)
    return variables | sandbox.starting_with(first)


def _library() -> str | None:
    """inherit.c, compiled. Only an emulated GPU needs a compiler, so without one it is left out."""
    if sys.platform != "linux":
        return None
    digest = hashlib.sha256(_SOURCE.read_bytes() + repr(os.uname().machine).encode()).hexdigest()
    path = sandbox.cache_folder() / f"inherit-{digest[:16]}.so"
    if not path.is_file():
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                compiler = shlex.split(os.environ.get("CC") or "cc")
                words = [*compiler, "-shared", "-fPIC", "-o", path.name, str(_SOURCE), "-ldl"]
                subprocess.run(words, cwd=scratch, capture_output=True, check=True)
                Path(scratch, path.name).replace(path)
    # LD_PRELOAD is split at spaces and colons, and has no way to quote them.
    return str(path) if path.is_file() and not re.search("[ :]", str(path)) else None

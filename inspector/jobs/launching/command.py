"""A launch line that is more than a Python script: running it, and all that it starts."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from inspector import sandbox
from inspector.jobs.launching import slurm
from inspector.jobs.launching.following import Following
from inspector.jobs.launching.stand_ins import interpreter_of
from inspector.jobs.process import Signalled
from inspector.results.errors import InspectorError
from inspector.sandbox.commands import STARTS_ELSEWHERE

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_SHELL_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch", ".sl", ".job", ".sub")
_SHELLS = ("sh", "bash", "zsh", "dash")
_PR_SET_CHILD_SUBREAPER = 36
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP")


def split_assignments(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The leading NAME=VALUE words, which only a shell would take, and the rest."""
    if len(words) == 1 and " " in words[0]:  # a whole line in quotes, which a shell will get
        return {}, list(words)
    count = next((at for at, word in enumerate(words) if not _ASSIGNMENT.match(word)), None)
    if count is None:
        raise InspectorError(f"There is no command after {words[-1]}. Add the one that trains.")
    pairs = (word.partition("=") for word in words[:count])
    return {name: value for name, _, value in pairs}, list(words[count:])


def is_python_script(word: str) -> bool:
    """Whether `python` would take it as its first word. Otherwise it is a program."""
    path = Path(word)
    if path.suffix in (".py", ".ipynb"):
        first = word.split()[0]
        return first == word or os.path.lexists(word) or not (_program(first) or "=" in first)
    if not os.path.isfile(word) or path.suffix in _SHELL_SUFFIXES:
        return False
    start = _start_of(word)
    if re.match(rb"#!\S*env python", start):
        return True
    return not (start.startswith((b"#!", b"\x7fELF")) or b"#SBATCH" in start or _program(word))


def _start_of(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(1024).removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise InspectorError(f"Cannot read {path}: {error.strerror}.") from error


def _program(name: str) -> str | None:
    return shutil.which(name, path=_search_path())


def _search_path() -> str:
    """With Inspector's own environment last, which need not be the active one."""
    return os.pathsep.join(dict.fromkeys([*os.get_exec_path(), os.path.dirname(sys.executable)]))


class Command:
    def __init__(self, words: Sequence[str], name: str | None = None) -> None:
        self.name, self._words = name or shlex.join(words[:2]), list(words)
        first, program = words[0], _program(words[0])
        if len(words) == 1 and not program and not os.path.isfile(first) and " " in first:
            self.name, self._words = first, ["bash", "-c", first]  # a whole line in quotes
        elif os.path.isfile(first) and (not program or Path(first).suffix in _SHELL_SUFFIXES):
            self._words = [*interpreter_of(Path(first)), *words]
        elif not program and first not in STARTS_ELSEWHERE:
            raise InspectorError(
                f"There is no script or command {first}. Check its path, which starts at "
                f"{Path.cwd()}, or activate the environment that has it. Name a module with -m."
            )
        start = _start_of(program) if program and os.access(program, os.R_OK) else b""
        self.is_shell = not ("python" in Path(first).name or b"python" in start[:256])
        self._directives = self._batch_options()
        self._signal: int | None = None

    def _batch_options(self) -> slurm.Options:
        """The #SBATCH lines of a script that is run directly."""
        if not any(Path(word).name in _SHELLS for word in self._words[:2]):
            return {}
        files = [word for word in self._words[1:] if Path(word).name not in _SHELLS]
        if not (script := next(filter(os.path.isfile, files[:3]), None)):
            return {}
        if b"\r\n" in _start_of(script):
            raise InspectorError(
                f"{script} has Windows line ends, which a shell takes as part of each command. "
                f"Save it with Unix ones, as with: dos2unix {shlex.quote(script)}"
            )
        return slurm.directives(Path(script))

    def run(self) -> BaseException | None:
        """Run it, and return its failure as Python would raise it."""
        following = Following.inherited()
        assert following
        variables = {**os.environ, "PATH": _search_path()}
        if self._directives and following.is_trial:
            variables |= slurm.allocation(self._directives, {})
        if sys.platform == "linux":  # what a shell leaves in the background then becomes ours
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        words = [self._words[0], *map(sandbox.in_mirror, self._words[1:])]
        for name in _PASSED_ON:
            if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
                signal.signal(getattr(signal, name), self._pass_on)
        try:
            status = subprocess.Popen(words, env=variables).wait()
        except OSError as error:
            raise InspectorError(f"Cannot run {words[0]}: {error.strerror}.") from error
        # After `nohup python train.py &` the job is still to come. After a signal, its report is.
        if self._signal:
            _signal_all(signal.SIGTERM)
        with contextlib.suppress(ChildProcessError):
            while os.name == "posix" and (self._signal or not (status or following.has_trained())):
                os.wait()
        if following.is_trial:
            _signal_all(signal.SIGTERM)
        if self._signal:
            return Signalled(self._signal)
        return Signalled(-status) if status < 0 else SystemExit(status) if status else None

    def _pass_on(self, number: int, _: object) -> None:
        if self._signal:
            _signal_all(signal.SIGKILL)
        elif not (number == signal.SIGINT and _is_in_foreground()):  # a terminal tells them itself
            _signal_all(number)
        self._signal = self._signal or number


def _signal_all(number: int) -> None:
    import psutil

    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.send_signal(number)


def _is_in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False

"""Compiling the emulated runtime into the user's cache, for the torch that is installed."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from inspector.emulation import stubs
from inspector.results.errors import InspectorError
from inspector.sandbox import cache_folder

DRIVER, NVML = "libcuda.so.1", "libnvidia-ml.so.1"

_SOURCES = Path(__file__).parent / "csrc"
_INSTALL = "Install PyPI's build, which needs no GPU: pip install --force-reinstall 'torch<2.15'"


@functools.cache
def compiled_runtime() -> Path:
    """The folder that has the two libraries. This does not import torch."""
    if sys.platform != "linux":
        raise InspectorError(
            f"Emulating a GPU needs Linux, and this is {sys.platform}. Use WSL 2, a Linux "
            "container or a Linux server, or leave --gpu out to measure on the CPU."
        )
    version, headers = _find_cuda()
    bindings = _nvml_bindings()
    digest = hashlib.sha256(f"{version}{bindings}".encode())
    for path in (*sorted(_SOURCES.rglob("*.[ch]")), Path(stubs.__file__), *headers):
        digest.update(path.read_bytes())
    cache = cache_folder()
    folder = cache / f"cuda-{version}-{digest.hexdigest()[:16]}"
    try:
        if not (folder / DRIVER).is_file():
            _compile(folder, version, headers, bindings)
    except OSError as error:
        raise InspectorError(
            f"Cannot compile the emulated GPU into {cache}: {error.strerror}. Set XDG_CACHE_HOME "
            "to a folder that you can write to."
        ) from error
    return folder


def _find_cuda() -> tuple[int, list[Path]]:
    """The version of torch's CUDA as in CUDA_VERSION, and the headers of its libraries."""
    torch = importlib.util.find_spec("torch")
    if not (torch and torch.origin):
        raise InspectorError(
            f"Emulating a GPU needs torch, and {sys.executable} lacks it. {_INSTALL}"
        )
    facts = Path(torch.origin).with_name("version.py").read_text("utf-8")
    if not (cuda := re.search(r"^cuda\b.*= ['\"](\d+)\.(\d+)", facts, re.MULTILINE)):
        raise InspectorError(
            "Emulating a GPU runs torch's own CUDA code, and this build of torch has none: it is "
            f"for the CPU only, or for another maker's GPUs. {_INSTALL}"
        )
    major, minor = map(int, cuda.groups())
    if major not in (12, 13):
        raise InspectorError(f"This torch is built for CUDA {major}, not 12 or 13. {_INSTALL}")
    nvidia = importlib.util.find_spec("nvidia")
    # CUDA 13's packages share one folder, and CUDA 12's have one each. Both may be installed.
    folders = [
        folder
        for root in (nvidia and nvidia.submodule_search_locations) or ()
        for folder in sorted(Path(root).glob("*/include"))
        if folder.parent.name == "cudnn" or (folder.parent.name == "cu13") == (major == 13)
    ]
    headers = []
    for name in stubs.HEADERS:
        if not (found := [folder / name for folder in folders if (folder / name).is_file()]):
            raise InspectorError(
                f"Emulating a GPU needs {name}, from the NVIDIA packages that pip installs with "
                f"torch, and this torch came without it. {_INSTALL}"
            )
        headers.append(found[0])
    return 1000 * major + 10 * minor, headers


def _nvml_bindings() -> str:
    """The source of pynvml, which another environment's Python may lack."""
    spec = importlib.util.find_spec("pynvml")
    return Path(spec.origin).read_text("latin-1") if spec and spec.origin else ""


def _compile(folder: Path, version: int, headers: list[Path], nvml_bindings: str) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if not shutil.which(compiler[0]):
        raise InspectorError(
            f"Emulating a GPU needs a C compiler the first time, and there is no {compiler[0]!r}. "
            "Install one, as with `apt-get install gcc`, or name yours in the variable CC."
        )
    flags = ["-shared", "-fPIC", "-O1", "-fexceptions", "-Wl,-Bsymbolic"]
    flags += [f"-DCUDA_VERSION={version}", f"-I{_SOURCES}", f"-I{headers[0].parent}"]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        generated, nvml = Path(scratch, "stubs.c"), _SOURCES / "nvml.c"
        generated.write_text(stubs.stub_source(headers))
        unsupported = Path(scratch, "nvml_stubs.c")
        unsupported.write_text(stubs.nvml_stub_source(nvml_bindings))
        driver = [generated, *sorted(set(_SOURCES.glob("*.c")) - {nvml}), "-ldl", "-lpthread"]
        for name, inputs in ((NVML, [nvml, unsupported]), (DRIVER, driver)):
            command = [*compiler, *flags, f"-Wl,-soname,{name}", "-o", name, *map(str, inputs)]
            done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
            if done.returncode:
                raise InspectorError(
                    f"{compiler[0]} could not compile the emulated GPU. Install the C library's "
                    "headers, as with `apt-get install gcc libc6-dev`, or name another compiler in "
                    f"the variable CC. It said: {done.stderr.strip()[-600:]}"
                )
            Path(scratch, name).replace(folder / name)

"""Stores a release's files in tests/data, and records what it offers and gives.

    mkdir /tmp/release && git archive 0e87277 inspector docs README.md | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release:. python -P -m tests.support.released 0e87277

Whatever is in tests/data already is left as it is.
"""

import gzip
import json
import re
import socket
import sys
import tempfile
from pathlib import Path

import torch

from tests.support.paths import DATA, ROOT
from tests.support.released.figures import STORED, figures, plain
from tests.support.released.jobs import JOBS, LARGE, LIBRARY, describe_job, python, relative
from tests.support.released.surface import SURFACE

WRITTEN_BY = {
    "run-v2-leaks.json.gz": JOBS["watch leaks"],
    "run-v2-out-of-memory.json.gz": JOBS["watch out of memory"],
    "run-v2-played-rank.json.gz": JOBS["track with FSDP"],
    "run-v2-ranks": "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 "
    "-m inspector watch --out out data_parallel.py",
    "fit-v1-not-enough.json.gz": JOBS["fit"],
    "profile-v3-gpu.json.gz": "-m inspector run models.py:transformer --seq 512 --gpu t4 --out out",
    "plan-v2-offload-chunk.json.gz": f"-m inspector plan {LARGE} --gpu t4 --budget 205MiB "
    "--allow offload,chunk --out out/plan.json",
    "audit-v1-lines.json.gz": "-m inspector audit models.py:mlp --batch 4096 --out out",
    "sweep-v1-whole": "-m inspector sweep study.toml --out out/study.csv --device cpu",
}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(gzip.compress(text.encode(), mtime=0) if path.suffix == ".gz" else text.encode())


def store(name):
    """Stores the one file of this format that the command writes, or else all that `load` reads."""
    with tempfile.TemporaryDirectory() as folder:
        print(python(folder, WRITTEN_BY[name]).stderr, file=sys.stderr)
        out = Path(folder, "out")
        if name.endswith(".gz"):
            copies = {out / f"{name.partition('-')[0]}.json": DATA / name}
        else:
            paths = out.glob("run-*.json") if name.startswith("run") else out.rglob("*")
            copies = {path: DATA / name / path.relative_to(out) for path in paths if path.is_file()}
        for path, copy in copies.items():
            content = path.read_bytes()
            text = (gzip.decompress(content) if path.suffix == ".gz" else content).decode()
            write(copy, relative(text, folder).replace(f",{socket.gethostname()},", ",node1,"))


def documented_surface():
    """The surface without the attributes, keywords and constructors that the manual leaves out."""
    pages = [LIBRARY / "README.md", *LIBRARY.glob("docs/*.md")]
    code = re.findall(r"```.*?```|`[^`]+`", "\n".join(map(Path.read_text, pages)), re.DOTALL)
    words = {"__enter__", "_repr_html_", *re.findall(r"\w+", " ".join(code))}
    words -= {"count", "index"}  # of a named tuple: the manual has them in other senses
    surface = {section: describe() for section, describe in SURFACE.items()}
    left_out = set()
    for owner, names in surface["names"].items():
        if owner not in ("results", "instances"):
            absent = [each for each in names if ": " in each and each.split(":")[0] not in words]
            left_out |= {f"{owner}.{each.split(':')[0]}" for each in absent}
            names[:] = [each for each in names if each not in absent]
    left_out |= {name for name in surface["signatures"] if name.split(".")[-1][0].isupper()}
    print("Not in the manual:", *sorted(left_out), file=sys.stderr)
    return {
        section: {name: entry for name, entry in entries.items() if name not in left_out}
        for section, entries in surface.items()
    }


def surface_text():
    """The surface as JSON, with an entry to a line."""
    sections = []
    for section, entries in documented_surface().items():
        lines = (f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
        sections.append(f' "{section}": {{\n' + ",\n".join(lines) + "\n }")
    return "{\n" + ",\n".join(sections) + "\n}\n"


def figures_text():
    return json.dumps({name: plain(figures(name, DATA / name)) for name in STORED})


def jobs_text():
    return json.dumps({"torch": torch.__version__, "jobs": {n: describe_job(n) for n in JOBS}})


def main(release):
    if LIBRARY == ROOT:
        sys.exit(f"This is today's code. Put the release first on PYTHONPATH.\n\n{__doc__}")
    for name in WRITTEN_BY:
        if not (DATA / name).exists():
            store(name)
    for name, text in {
        f"surface-{release}.json": surface_text,
        f"figures-{release}.json.gz": figures_text,
        f"jobs-{release}.json.gz": jobs_text,
    }.items():
        if not (DATA / name).exists():
            write(DATA / name, text())


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Telling Inspector's files from the user's, so that `--out` replaces only the former.

A file is known by its beginning, so those of earlier releases and other machines are known too.
"""

from __future__ import annotations

import gzip
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from inspector.results import files
from inspector.results.errors import InspectorError

_HEAD_BYTES = 2**16
_FIRST_COLUMNS = (
    "node,op,module,source",
    "bytes,kind,shape,dtype",
    "module,type,calls,mem_held",
    "category,bytes,event,phase",
    "event,phase,op,module",
    "bytes,category,op,module",
    "bytes,category,shape,source",
    "step,peak_bytes,end_bytes",
    "bytes_per_step,category,op",
    "device,peak_bytes,reserved_bytes,pinned_bytes",
    "kind,bytes,op,module",
    "remedy,needed_bytes,(recommended,)?largest",
    "gpu,fits,needed_bytes,step_seconds",
    "shard,batch,accumulate,needed_bytes",
    "needed_bytes,peak_bytes,extra_time_ms",
    "figure,before_bytes,after_bytes",
    "module,type,status,before_bytes",
    "module,op,source,status,before_bytes",
    "category,module,op,source,before_bytes",
    "estimator,estimate_bytes,measured_bytes",
    "estimator,points,not_estimated",
    "estimator,by,name,estimate_bytes",
)
_BEGINNINGS = (
    r'\{\s*"format": "inspector-',
    r"\s*<!doctype html>.{0,2000}: memory in training</title>",
    # A validation of a sweep has the points' own columns first.
    rf"(\xef\xbb\xbf)?([^\n]*,)?({'|'.join(_FIRST_COLUMNS)})\b",
    r'\{"fw": \[[^]]*\], "bw": ',  # the exports: rotor, rotor-text, knapsack, twremat, snapshot
    r"\[\(([\d.e+-]+, ){5}\d+\), ",
    r'\{"memory": \[[^]]*(\Z|\], "runtime": )',
    r"p remat2\n(memlimit \d+\n)?node 0 deps ",
    r"\x80\x04.*\x8c\x09inspector\x94",
    r"\Z",  # an empty file loses nothing
)
_OURS = re.compile("|".join(_BEGINNINGS).encode(), re.DOTALL)


def is_ours(path: Path) -> bool:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            return bool(_OURS.match(file.read(_HEAD_BYTES)))
    except (OSError, EOFError, zlib.error):
        return False


def check_replaceable(paths: Iterable[Path | None]) -> None:
    for path in paths:
        if path is not None and path.is_file() and not is_ours(path):
            raise InspectorError(
                f"{path} is there already, and Inspector did not write it, so it is left as it is. "
                "Choose another path, or move that file away."
            )


def replace_ours(texts: Mapping[Path, files.Text]) -> None:
    """A writer for `files.write_with`. It writes nothing if one of the paths is the user's."""
    check_replaceable(texts)
    files.replace_files(texts)

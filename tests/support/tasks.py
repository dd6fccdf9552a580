"""Functions for the runner to call in a job's process."""

import os
import sys
import time
from pathlib import Path

from inspector.jobs.importing import load_function

calls = []


def count_calls(job):
    calls.append(job)
    return len(calls), os.getpid()


def meet(job, folder, count):
    """How many tasks were in the folder at once, after waiting a while for `count` of them."""
    (mark := Path(folder, str(os.getpid()))).touch()
    deadline = time.monotonic() + job.keywords["patience"]
    while (present := len(os.listdir(folder))) < count and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(0.3)
    mark.unlink()
    return present


def stall(job, note):
    Path(f"{note}.part").write_text(str(os.getpid()))
    os.rename(f"{note}.part", note)
    time.sleep(600)


def write_and_name_gpu(job, path):
    import torch

    Path(path).write_text("made up")
    return torch.cuda.get_device_name() if job.gpu else None


def shout(job):
    print("to stdout")
    os.write(2, b"to stderr\n")
    sys.exit(0)


def call_target(job, *arguments):
    return load_function(job.target, "")(*arguments)

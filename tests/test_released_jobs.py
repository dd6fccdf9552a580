"""Whole jobs give what they gave in the release, down to each storage, event and span."""

import gzip
import json

import pytest
import torch

from tests.support.paths import DATA
from tests.support.released.figures import differences
from tests.support.released.jobs import describe_job

RECORD = json.loads(gzip.decompress((DATA / "jobs-0e87277.json.gz").read_bytes()))
RELEASED = RECORD["jobs"]

pytestmark = [pytest.mark.slow, pytest.mark.starts_emulation]


@pytest.mark.parametrize("job", RELEASED)
def test_a_job_gives_what_it_gave(job):
    then, now = RELEASED[job], describe_job(job)
    assert now["status"] == then["status"]
    assert [key for key in then["keys"] if key not in now["keys"]] == []
    assert [name for name in then["files"] if name not in now["files"]] == []
    for name, columns in then["files"].items():
        assert [column for column in now["files"][name] if column in columns] == columns
    if torch.__version__ != RECORD["torch"]:
        pytest.skip(f"the figures are those of torch {RECORD['torch']}; keys and files are right")
    assert list(differences(then["figures"], now["figures"]))[:20] == []
    assert [notice for notice in then["notices"] if notice not in now["notices"]] == []

import json

import inspector
from inspector.results.result import document_of
from tests.support.paths import ROOT


def test_a_runs_file_may_name_a_failed_request(tmp_path):
    old = inspector.load(ROOT / "tests/data/run-v1.json")
    assert old.out_of_memory is None
    failure = {"requested_bytes": 2**40, "source": "train.py:7", "step": None}
    for given in (failure, {**failure, "reserved_unusable_bytes": 512}):
        (tmp_path / "run.json").write_text(json.dumps({**document_of(old), "out_of_memory": given}))
        defaults = {"reserved_unusable_bytes": None, "event": len(old.timeline) - 1}
        assert inspector.load(tmp_path).out_of_memory == defaults | given

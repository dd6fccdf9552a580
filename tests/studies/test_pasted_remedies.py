"""Every remedy's lines and `TrainingArguments`, run on the model that `from_pretrained` gives."""

import pytest

from experiments.remedies import checked


@pytest.mark.slow
@pytest.mark.starts_emulation
@pytest.mark.timeout(900)
def test_each_needs_what_was_promised_and_keeps_the_gradient(tmp_path):
    rows = checked("llama", tmp_path)
    for row in rows:
        assert row["needed_bytes"] and abs(row["error_percent"]) < 2, row
        assert (row["gradient_error"] or 0) < 1e-4, row
    compared = {(r["remedy"], r["loop"]) for r in rows if r["gradient_error"] is not None}
    assert compared >= {
        *(("batch 4 with accumulation over 2", loop) for loop in ("plain", "Trainer")),
        *(("checkpointing all 3 blocks", loop) for loop in ("plain", "Trainer")),
        ("a chunked loss", "plain"),
        ("sharding with FSDP over 2 GPUs, each at batch 4", "plain"),
    }

"""The comparison with Liger's figures, on a table whose one figure is worked out here."""

import csv

import pytest

from experiments.measured.__main__ import rows_of
from experiments.measured.emulating import emulated
from experiments.measured.figures import liger_cases


@pytest.mark.slow
@pytest.mark.starts_emulation
def test_a_listed_figure_gets_its_error_and_one_that_cannot_run_its_reason(tmp_path):
    # At the peak: the logits, their last gradient, their log-softmax, and two gradients in flight.
    mebibytes = 5 * (2 * 2048 * 4096 * 4) / 2**20
    row = {
        "kernel_name": "cross_entropy",
        "kernel_provider": "huggingface",
        "kernel_operation_mode": "full",
        "metric_name": "memory",
        "x_name": "V",
        "x_value": 4096,
        "y_value_50": 2 * mebibytes,
        "extra_benchmark_config_str": '{"B": 2, "T": 2048}',
        "gpu_name": "NVIDIA H100 PCIe",
    }
    (tmp_path / "liger").mkdir()
    with (tmp_path / "liger" / "all_benchmark_data.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, row)
        writer.writeheader()
        writer.writerows([row | {"x_value": 2**24}, row | {"kernel_provider": "liger"}, row])
    cases = liger_cases(tmp_path)
    (too_large,), (halved,) = map(rows_of, cases, emulated("operators", cases))
    assert too_large["error_percent"] is None and "OutOfMemoryError" in too_large["failure"]
    assert halved["error_percent"] == pytest.approx(-50, abs=0.02)

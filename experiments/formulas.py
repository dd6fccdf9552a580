"""Every estimator against a sweep over GPT-2, BERT and Llama shapes."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import inspector
from experiments.common import write_plot, write_table


def plot(points: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(11, 4), layout="constrained")
    names = list(points["estimator"].unique())
    models = points.groupby("target", sort=False)
    for axes, (model, own) in zip(
        figure.subplots(1, 3, sharex=True, sharey=True), models, strict=True
    ):
        for shift, ((dtype, attention), rows) in enumerate(own.groupby(["dtype", "attention"])):
            heights = rows["estimator"].map(names.index) + (shift - 1.5) / 6
            axes.scatter(rows["error_percent"], heights, s=14, label=f"{dtype}, {attention}")
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set(title=model, xlabel="Error (%)", yticks=range(len(names)), yticklabels=names)
        axes.grid(axis="x", alpha=0.3)
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        grid, sweep = Path(__file__).with_suffix(".toml"), Path(folder, "sweep.csv")
        command = [sys.executable, "-m", "inspector", "sweep", grid, "--out", sweep, "--no-timing"]
        subprocess.run(command, check=True)
        result = inspector.validate(sweep)
    points, parts = result.points.drop(columns="problem"), result.parts
    for table in (points, parts):
        table["target"] = table["target"].str.removeprefix("hf:configs/")
    write_table("formulas", points.round(2).to_dict("records"))
    # One length is enough to see where they go wrong.
    parts = parts[(parts["seq"] == 128) & (parts["estimator"] != "operators")]
    write_table("formula_parts", parts.to_dict("records"))
    write_plot("formulas", plot(points))


if __name__ == "__main__":
    main()

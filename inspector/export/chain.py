"""The step as rotor's chain of stages."""

import itertools
from typing import Any

import numpy
import pandas as pd
from typing_extensions import TypedDict

from inspector.export.cuts import cuts
from inspector.export.dataflow import Dataflow
from inspector.export.source import Source
from inspector.loading import ProfileOrPath
from inspector.results.frames import frame_of
from inspector.results.schema import Bytes
from inspector.simulation.step import LiveRange, levels_of


class StageRow(TypedDict):
    stage: Bytes
    start: Bytes  # its nodes are rows start to stop - 1 of the nodes table
    stop: Bytes
    module: str
    modules: tuple[str, ...]
    output_bytes: Bytes
    held_bytes: Bytes
    kept_bytes: Bytes
    gradient_bytes: Bytes
    fwd_tmp: Bytes
    bwd_tmp: Bytes
    time_fwd_ms: float
    time_bwd_ms: float


def rotor(profile: ProfileOrPath) -> dict[str, list[Any]]:
    """The six lists of rotor's `Chain`, in its order, in bytes and milliseconds."""
    rows = stage_rows(Source(profile))
    # The input is resident, so it counts for nothing. The loss is in the last stage.
    return {
        "fw": [row["time_fwd_ms"] for row in rows],
        "bw": [*(row["time_bwd_ms"] for row in rows), 0.0],
        "cw": [0, *(row["output_bytes"] for row in rows)],
        "cbw": [0, *(row["kept_bytes"] for row in rows)],
        "fwd_tmp": [row["fwd_tmp"] for row in rows],
        "bwd_tmp": [*(row["bwd_tmp"] for row in rows), 0],
    }


def rotor_text(profile: ProfileOrPath) -> str:
    """The same chain as the list of 6-tuples that rotor's `ChainStr` reads."""
    return f"{list(itertools.zip_longest(*rotor(profile).values()))}\n"


def stages(profile: ProfileOrPath) -> pd.DataFrame:
    """A row per stage of `rotor`, with its nodes and modules."""
    return frame_of(stage_rows(Source(profile)), StageRow)


def stage_rows(source: Source) -> list[StageRow]:
    outputs, flow = cuts(source), Dataflow(source)
    gradients = [0] * len(source.nodes)  # by the node whose backward first makes them
    for data in flow.data:
        if data["kind"] == "leaf_gradient" and data["replaces"] is None:
            gradients[flow.compute[data["maker"] or 0]["node"] or 0] += data["bytes"]
    times = {(step["phase"], step["node"]): step["time_ms"] for step in flow.compute}

    peaks = numpy.maximum.reduceat(source.levels, source.starts[len(source.nodes) : -1])
    backward_peaks = dict(zip(source.graph["backward_order"], peaks.tolist(), strict=True))

    rows: list[StageRow] = []
    held_before = kept_before = input_bytes = 0
    gradients_after = sum(gradients)
    for start, stop in itertools.pairwise((0, *outputs)):
        span = range(start, stop)
        output = source.size(outputs[stop])
        held = sum(source.rows[index]["mem_held"] for index in span)
        kept = held + source.size(n for n in outputs[stop] if n not in source.held)
        gradients_after -= sum(gradients[start:stop])
        # Rotor has no place for the weights' gradients but its temporaries. Those of all later
        # stages may exist when this one is recomputed. Sparse ones are smaller than their shapes.
        later_gradients = min(gradients_after, int(source.levels[-1]))
        in_model = int(source.levels[source.starts[start] : source.starts[stop]].max())
        forward = max(
            in_model - kept_before - kept,
            later_gradients + _own_peak(source, span, saving=True) - kept,
            later_gradients + _own_peak(source, span, saving=False) - output,
        )
        levels = [backward_peaks[index] for index in span if index in backward_peaks]
        backward = max(levels, default=held_before + later_gradients) - held_before
        modules = tuple(dict.fromkeys(source.rows[index]["module"] for index in span))
        rows.append(
            StageRow(
                stage=len(rows),
                start=start,
                stop=stop,
                module=_common_module(modules),
                modules=modules,
                output_bytes=output,
                held_bytes=held,
                kept_bytes=kept,
                gradient_bytes=sum(gradients[start:stop]),
                fwd_tmp=max(forward, 0),
                # Rotor itself counts the gradients of the stage's input and output.
                bwd_tmp=max(backward - kept - input_bytes - output, 0),
                time_fwd_ms=sum(times["forward", index] for index in span),
                time_bwd_ms=sum(times.get(("backward", index), 0.0) for index in span),
            )
        )
        held_before, kept_before, input_bytes = held_before + held, kept_before + kept, output
    return rows


def _own_peak(source: Source, span: range, saving: bool) -> int:
    """The peak of what a stage allocates, when it saves for backward or when it does not."""
    ends, lives = source.death if saving else source.dropped, []
    for index in span:
        unmade = [] if saving else source.phantoms_of(index)
        for number in {*source.made[index], *source.temporaries[index]}.difference(unmade):
            lives.append(LiveRange(source.born[number], ends[number], source.size([number])))
    return int(levels_of(lives, range(source.starts[span.start], source.starts[span.stop])).max())


def _common_module(names: tuple[str, ...]) -> str:
    columns = zip(*(name.split(".") for name in names), strict=False)
    return ".".join(parts[0] for parts in itertools.takewhile(lambda p: len(set(p)) == 1, columns))

"""A step whose output layer and loss run in slices of tokens, as `remedies.chunk_loss` has it.

The logits and all that is made of them go. In their place the loss has scratch space: the same
tensors, for one slice.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from inspector.results.schema import ProfileDocument, TensorRecord
from inspector.results.sizes import element_bytes
from inspector.simulation.rewriting import Rewrite
from inspector.simulation.step import LiveRange, Simulation, levels_of

# For each token: its row and its label, which last as long as the loss; and a row and three losses.
_LASTING_BYTES, _PASSING_BYTES = (8, 8), (8, 4, 4, 4)
_SLICE_MS = 0.5  # in Python, roughly


class Head(NamedTuple):
    module: str
    nodes: tuple[int, ...]  # the output layer, the calls on its logits, and last the loss
    tokens: int
    classes: int


def chunking_ms(step: Simulation, head: Head, tokens: int) -> float:
    """The time that slicing adds, as backward computes each slice again."""
    again = sum(step.rows[index]["time_fwd_ms"] or 0.0 for index in head.nodes)
    return again + _SLICE_MS * math.ceil(head.tokens / tokens)


def chunked(document: ProfileDocument, head: Head, tokens: int) -> ProfileDocument:
    step = Simulation(document)
    rewrite, (first, *_, last) = Rewrite(step), head.nodes
    lives = _slice_lives(step, head, tokens)
    for number in lives:
        rewrite.remove(number)
    hidden, weight, *_ = step.calls[first]["operands"]
    for number in step.made[first]:  # autocast's copy of the hidden states is made by slices too
        shape = step.storages[number]["shape"] or ()
        if shape != weight["shape"] and math.prod(shape) == math.prod(hidden["shape"]):
            rewrite.remove(number)

    forward, backward = rewrite.stages(last, "forward"), rewrite.stages(last, "backward")
    copied = [] if _is_contiguous(hidden) else [_bytes(hidden)]
    passing = [rewrite.add(last, n) for n in (*copied, *(head.tokens * n for n in _PASSING_BYTES))]
    others = (each for index in head.nodes[1:] for each in step.calls[index]["operands"])
    copies = [_bytes(each) for each in others if math.prod(each["shape"]) in (1, head.classes)]
    lasting = [rewrite.add(last, n) for n in (*copies, *(head.tokens * n for n in _LASTING_BYTES))]
    sliced = [_bytes(hidden) // head.tokens * tokens] * 2
    for index in head.nodes:  # a slice is not written in place, so what is saved is a copy
        if step.calls[index]["written"]:
            sliced += (lives[number].nbytes for number in step.droppable[index] if number in lives)
    ticks = range(step.starts[first], step.starts[last + 1])
    forward.insert(0, rewrite.scratch(last, sliced + _at_peak(lives, ticks)))
    forward[0][:0] = [("allocate", number) for number in lasting + passing]

    totals = [_bytes(each) for each in (hidden, *_weights(step, first)) if each["requires_grad"]]
    end = step.starts[step.position_at(step.backward_starts[first]) + 1]
    ticks = range(step.starts[first], end)  # each slice goes forward again
    backward.append(rewrite.scratch(last, totals + sliced + _at_peak(lives, ticks)))
    backward[-1] += [("drop", number) for number in passing]
    for number in step.nodes[first]["operands"][0][0]:  # even if the weight is frozen
        backward[-1].append(("release", len(rewrite.keeps)))
        rewrite.keeps.append((first, number, False))
    _add_in_place(step, rewrite, first)
    return rewrite.document


def _slice_lives(step: Simulation, head: Head, tokens: int) -> dict[int, LiveRange]:
    """By storage of the logits' size: when its like is alive for a slice, and how large it is."""
    last_use = {number: index for index in head.nodes for number in step.used[index]}
    lives = _lives_in_head(step, head, tokens)
    for number, born in step.born.items():
        storage, death = step.storages[number], step.death[number]
        if (index := storage["maker"]) is None or index not in head.nodes[1:]:
            continue
        call = step.calls[index]
        counts = [max(math.prod(each["shape"]) for each in call["operands"])]
        if index != head.nodes[-1]:
            counts.append(math.prod(call["outputs"][0]["shape"]))
        if storage["bytes"] < min(counts):
            continue
        if storage["kind"] == "activation":  # no variable holds it
            used = step.starts[last_use.get(number, index) + 1]
            death = max([used, *step.keepers[number].values()])
        whole = counts[0] if storage["bytes"] % counts[0] == 0 else min(counts)
        share = min(tokens * head.classes / whole, 1)
        lives[number] = LiveRange(born, death, math.ceil(storage["bytes"] * share))
    return lives


def _lives_in_head(step: Simulation, head: Head, tokens: int) -> dict[int, LiveRange]:
    """The logits, and the scratch space of the matmuls, which may or may not grow with them."""
    first, count, lives = head.nodes[0], head.tokens * head.classes, {}
    (logits,) = step.nodes[first]["outputs"][0][0]
    width = step.calls[first]["operands"][0]["shape"][-1]
    for number, born in step.born.items():
        storage, death = step.storages[number], step.death[number]
        is_scratch = step.position_at(born) == step.position_at(death - 1)
        if storage["maker"] != first or not (number == logits or is_scratch):
            continue
        if storage["kind"] == "gradient":
            continue
        copies, rest = divmod(storage["bytes"], count)
        is_like_weight = head.tokens <= 4 * width and storage["bytes"] >= width * head.classes
        nbytes = copies * tokens * head.classes + rest
        if number == logits:  # a slice's gradient is taken with respect to them
            lives[number] = LiveRange(born, step.end, nbytes)
        else:
            lives[number] = LiveRange(born, death, storage["bytes"] if is_like_weight else nbytes)
    return lives


def _at_peak(lives: dict[int, LiveRange], ticks: range) -> list[int]:
    tick = ticks.start + int(levels_of(lives.values(), ticks).argmax())
    return [life.nbytes for life in lives.values() if life.start <= tick < life.stop]


def _weights(step: Simulation, index: int) -> list[TensorRecord]:
    """A matmul's weights, as they were before autocast."""
    pairs = zip(step.nodes[index]["operands"][1:], step.calls[index]["operands"][1:], strict=True)
    return [
        step.calls[step.storages[number]["maker"] or 0]["operands"][0]
        if number in step.casts
        else record
        for ((number,), _), record in pairs
    ]


def _add_in_place(step: Simulation, rewrite: Rewrite, first: int) -> None:
    """Add the embedding's gradient in place to a tied weight's, which is no longer a view."""
    for index in step.graph["backward_order"]:
        for position, stage in enumerate(step.nodes[index]["backward"]):
            if [verb for verb, _ in stage] != ["allocate", "drop", "drop"]:
                continue
            total, old = (step.storages[number] for _, number in stage[:2])
            if old["maker"] == first != index and old["kind"] == total["kind"] == "gradient":
                rewrite.remove(stage[1][1])
                allocation = rewrite.stages(index, "backward")[position].pop(0)
                rewrite.stages(first, "backward")[0].append(allocation)
                return


def _bytes(tensor: TensorRecord) -> int:
    return math.prod(tensor["shape"]) * element_bytes(tensor["dtype"])


def _is_contiguous(tensor: TensorRecord) -> bool:
    dims = [dim for dim in zip(tensor["shape"], tensor["stride"] or (), strict=False) if dim[0] > 1]
    return all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(dims))

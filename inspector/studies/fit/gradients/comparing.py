"""Comparing a small copy's gradients and buffers with and without each remedy."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from inspector.jobs.job import Job
from inspector.remedies.kinds import all_kinds
from inspector.remedies.kinds.micro_batches import SPLITTING
from inspector.remedies.remedy import GradientComparison, Tried
from inspector.remedies.weighting import IGNORE_INDEX, Key, Reduction, Tokens, Weighting
from inspector.results.errors import InspectorError, describe
from inspector.studies.fit.gradients.batches import halves, padded, tensors_of
from inspector.studies.fit.gradients.passes import CPU, Inputs, Operators, SmallCopy, Trained
from inspector.studies.fit.structure import structure_of

# Of each tensor's norm. Rounding is far less, but can move a ReLU across zero.
_TOLERANCE = 5e-3
_FLOOR = 1e-3  # of the largest gradient's norm: one that is zero in theory is all rounding
_SLICE_TOKENS = 40  # several slices, which end inside rows


def compare(small: SmallCopy, job: Job) -> GradientComparison:
    """Which remedies keep the job's results. It seeds the process's random generators."""
    inputs, counts = padded(small)
    plain = small.trained([inputs])
    norms = [float(each.norm()) for each in plain.gradients[0].values()]
    if not 0 < sum(norms) < math.inf:
        raise InspectorError("Its gradients are zero or not finite with random weights.")
    with Operators():
        structure = structure_of(small.fresh(), CPU)._replace(slice_tokens=_SLICE_TOKENS)
    differences: dict[str, str | None] = {}
    obstacle, weighting, suits_trainer = None, Weighting(), False
    for kind in all_kinds():
        remedy = kind(job, structure)
        if Tried.CHANGING_RESULTS in kind.tried or not remedy.applies():
            continue
        changed = remedy.change(job)
        if (name := remedy.compared_as(changed)) is None or name in differences:
            continue
        try:
            if name == SPLITTING:
                weighting, differences[name] = _split(small, inputs, counts, plain)
                suits_trainer = bool(structure.checkpointing_argument) and _suits_trainer(
                    small, inputs
                )
            else:
                edited = small.trained([inputs], remedy.edits(changed))
                differences[name] = _difference(plain, edited.gradients[0], edited.state)
        except Exception as error:
            obstacle = obstacle or obstacle_of(error)
    return GradientComparison(differences, obstacle, weighting, suits_trainer)


def _split(
    small: SmallCopy, inputs: Inputs, counts: Mapping[Tokens, Key], plain: Trained
) -> tuple[Weighting, str | None]:
    """The weighting of two half batches that comes closest to the whole, and what still differs."""
    parts = halves(inputs)
    split = small.trained(parts)
    shares = {Weighting(Reduction.MEAN): [0.5, 0.5], Weighting(Reduction.SUM): [1.0, 1.0]}
    for tokens, key in counts.items():
        numbers = [_count(tokens, tensors_of(part)[key]) for part in parts]
        if sum(numbers):
            shares[Weighting(Reduction.MEAN, tokens)] = [each / sum(numbers) for each in numbers]

    def added(weighting: Weighting) -> dict[str, Tensor]:
        total: dict[str, Any] = {}
        for share, gradients in zip(shares[weighting], split.gradients, strict=True):
            for name, gradient in gradients.items():
                total[name] = total.get(name, 0) + share * gradient
        return total

    def distance(weighting: Weighting) -> float:
        return math.hypot(*_distances(plain.gradients[0], added(weighting)).values())

    best = min(shares, key=distance)
    if not (difference := _difference(plain, added(best), split.state)):
        return best, None
    # A loss that mixes examples is near none of them, and one may be the nearest by chance.
    is_clear = distance(best) < distance(Weighting()) / 2
    return best if is_clear else Weighting(), difference


def _count(tokens: Tokens, tensor: Tensor) -> int:
    if (axis := tokens.shifted_axis) is not None:
        tensor = tensor.narrow(axis, 1, tensor.shape[axis] - 1)
    return int((tensor != tokens.ignored).sum())


def _suits_trainer(small: SmallCopy, inputs: Inputs) -> bool:
    """Whether the losses of two halves, as transformers' `Trainer` scales them, add up.

    It passes `num_items_in_batch` to a model that takes any keyword, and then does not divide the
    loss. Many such models ignore that keyword.
    """
    model: Any = small.step.model
    model = model.get_base_model() if hasattr(model, "peft_config") else model
    kinds = [each.kind for each in inspect.signature(model.forward).parameters.values()]
    takes_count = getattr(model, "accepts_loss_kwargs", inspect.Parameter.VAR_KEYWORD in kinds)
    extra = {}
    if takes_count and isinstance(labels := inputs[1].get("labels"), Tensor):
        extra["num_items_in_batch"] = (labels != IGNORE_INDEX).sum()
    whole, *parts = (small.loss((a, k | extra)) for a, k in (inputs, *halves(inputs)))
    return math.isclose(whole, sum(parts) / (1 if extra else len(parts)), rel_tol=1e-4)


def _difference(
    plain: Trained, gradients: Mapping[str, Tensor], state: Mapping[str, Tensor]
) -> str | None:
    """What differs most, in words, or None if nothing does by more than rounding."""
    checks: Sequence[tuple[Any, Any, float, Callable[[str], str]]] = (
        (plain.gradients[0], gradients, _FLOOR, lambda name: f"the gradient of {name}"),
        (plain.state, state, 0, str),
    )
    for expected, found, floor, words in checks:
        norms = {name: _norm(each) for name, each in expected.items()}
        least = max(floor * max(norms.values(), default=0), torch.finfo().tiny)
        shares = {
            name: distance / max(norms.get(name, 0), least)
            for name, distance in _distances(expected, found).items()
        }
        name = max(shares, key=shares.__getitem__, default="")
        if name and shares[name] > _TOLERANCE:
            size = f"{shares[name]:.1%}" if shares[name] < 10 else "far more than its size"
            return f"{words(name)} differs by {size}"
    return None


def _distances(expected: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> dict[str, float]:
    """A tensor that only one side has counts as zeros on the other."""
    distances = {}
    for name in {**expected, **found}:
        one, other = expected.get(name), found.get(name)
        if one is None or other is None:
            distances[name] = _norm(found[name] if one is None else one)
        elif one.shape != other.shape:
            distances[name] = math.inf
        else:
            distances[name] = _norm(_finite(one) - _finite(other))
    return distances


def _finite(tensor: Tensor) -> Tensor:
    """A mask may hold infinities, which are equal but have no difference."""
    wide = tensor.detach().to_dense().to(torch.promote_types(tensor.dtype, torch.float64))
    return wide.nan_to_num(1e30, 1e30, -1e30)


def _norm(tensor: Tensor) -> float:
    return float(_finite(tensor).norm())


def obstacle_of(error: Exception) -> str:
    return str(error) if isinstance(error, InspectorError) else f"It raised {describe(error)}."

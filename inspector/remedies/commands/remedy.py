"""What every remedy for a command has. This needs no torch.

A remedy only changes a `Job`: its `command`, and the text of its `files`. What is shown to the user
is the difference between the two jobs, so it is exactly what was run.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import ClassVar

from inspector.jobs.job import Job
from inspector.results.schema import MomentKind, RunDocument, TraceStorage

# The moments in which the model trains.
TRAINING: frozenset[MomentKind] = frozenset({"step", "longest_batch", "late_start"})
EVERY_MOMENT: frozenset[MomentKind] = TRAINING | {
    "loading", "evaluation", "saving", "growth", "other_ranks",
}  # fmt: skip
# The categories that grow with the batch, and those that grow with the model.
PER_BATCH = ("input", "activation", "activation_gradient", "temporary", "cache")
PER_WEIGHT = ("parameter", "gradient", "optimizer_state")


class CommandRemedy:
    """One way to lower the memory of the command `base`, at one strength.

    `run` is the document of `base`, in detail. Every subclass that has a `name` of its own, in a
    module of `trainers` or `loops`, is asked for its `proposals`.
    """

    # Remedies with one name do the same thing, so a combination has at most one of them. Those that
    # `trainers` and `loops` share: micro_batches, checkpointing, fused_loss, fused_optimizer,
    # eight_bit_optimizer, offloading, autocast, length_cap, evaluation_batch, sharded_state_dict.
    name: ClassVar[str]
    phrase: ClassVar[str]
    helps: frozenset[MomentKind] = TRAINING  # the moments whose peak it can lower
    extra_time_percent: float = 0  # a guess, which only decides what is tried first
    changes_results: bool = False  # by more than rounding
    # What else speaks against it, as the percentage of time that a user might pay to avoid it.
    drawback: float = 0
    needs_other_hardware: ClassVar[bool] = False
    # Not if it changes what one stage sends, what a micro-batch is, or how the ranks are laid out.
    suits_pipelines: ClassVar[bool] = True
    excludes: frozenset[str] = frozenset()  # the names that it cannot be combined with
    includes: frozenset[str] = frozenset()  # the names whose work it does too
    batch_size: int | None = None  # of each micro-batch, if it sets the command's own option
    # By category, the share of the bytes that is left with it. Others stay as they are.
    leaves: Mapping[str, float] = {}
    leaves_of_cache: ClassVar[float] = 1  # of what the allocator reserves and cannot use

    def __init__(self, base: Job, run: RunDocument) -> None:
        self.base, self.run = base, run

    @classmethod
    def proposals(cls, base: Job, run: RunDocument) -> Iterable[CommandRemedy]:
        """The remedy, if it applies. One with several strengths gives each, the mildest first."""
        remedy = cls(base, run)
        return [remedy] if remedy.applies() else []

    def applies(self) -> bool:
        """Whether `base` can be changed in this way, and does not use it already."""
        return True

    def obstacle(self) -> str | None:
        """Why it is not tried although it applies, in whole sentences."""
        return None

    def change(self, job: Job) -> Job:
        """Add the remedy to `base`, or to what other remedies have made of its words and files.

        It raises an `InspectorError` if they have made that impossible.
        """
        raise NotImplementedError

    def words(self) -> str:
        """A noun phrase for a list, such as "batch 2 with accumulation over 4"."""
        return self.phrase

    def caveat(self) -> str | None:
        """What the user has to know before they apply it, in whole sentences."""
        return None

    def share_left(self, storage: TraceStorage) -> float:
        """A guess at the share of one storage of `run` that is left, in a moment that it helps.

        The search multiplies those of a combination, to choose the few that are worth a trial. A
        guess that is too low costs a trial, and one that is too high puts the remedy off.
        """
        return self.leaves.get(storage["category"], 1)

    def took_effect(self, run: RunDocument) -> bool:
        """Whether the changed job's run, which has no detail, does what the words say.

        A script may ignore an option, or take a smaller batch and not the accumulation.
        """
        return True

    def steps_for_one(self) -> float:
        """How many of the changed job's steps take the examples of one of the user's."""
        return 1

    def host_bytes(self) -> int:
        """The RAM that it takes besides what the job took before, as far as `run` tells."""
        return 0

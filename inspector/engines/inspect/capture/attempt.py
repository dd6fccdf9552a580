"""How thoroughly to record. The cheapest way is tried first, and given up if it falls short."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NoReturn


class StartOverError(Exception):
    """Ends a forward that must be recorded in another way."""


@dataclass
class Attempt:
    drops_saved: bool  # keeps the recording as small as inference
    finds_aliases: bool = False  # searches the heap for aliases of a custom Function's `apply`
    is_warm: bool = False  # an earlier forward has let the compiler do its work
    next: Attempt | None = None  # stays set if the model swallows the error

    def need_saved_tensors(self, *unused: object) -> NoReturn:
        """Start over and keep saved tensors, because the forward differentiates by itself."""
        self.next = Attempt(False, self.finds_aliases, self.is_warm)
        raise StartOverError

    def need_steady_step(self) -> NoReturn:
        """Start over once warm. A forward that compiles keeps other tensors, for longer."""
        self.next = Attempt(self.drops_saved, self.finds_aliases, is_warm=True)
        raise StartOverError

    def end_early(self) -> NoReturn:
        """End the forward here, since the rest is of no interest."""
        self.next = self
        raise StartOverError

    def need_aliases(self) -> None:
        """Start over and look for aliases, because a custom Function ran without being seen."""
        if not self.finds_aliases:
            self.next = Attempt(self.drops_saved, True, self.is_warm)
            raise StartOverError

"""Replacing a module's forward, and putting it back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any, Self

import torch

from inspector.remedies.output_layer import plain_path
from inspector.results.errors import InspectorError, suggestion


class Handle:
    """Undoes a remedy, on `remove()` or at the end of a `with` block."""

    def __init__(self) -> None:
        self.undo = contextlib.ExitStack()

    def remove(self) -> None:
        self.undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


class Replacement:
    """A module's forward. It is an object, so that a copy of the model gets one of its own."""

    def __init__(self, module: torch.nn.Module) -> None:
        if not isinstance(module, torch.nn.Module):
            raise InspectorError(
                f"A remedy applies to a torch.nn.Module, not a {type(module).__name__}. Give it "
                "a module, such as one of the model's blocks."
            )
        if getattr(module.forward, "__func__", None) is torch.nn.Module.forward:
            raise InspectorError(
                f"A {type(module).__name__} is never called. Apply the remedy to each of its items."
            )
        self.module, self.is_removed = module, False
        self.previous: Callable[..., Any] | None = vars(module).get("forward")
        if any(type(each) is type(self) for each in replacements_of(module)):
            raise InspectorError(
                f"This {type(module).__name__} has that remedy already. Remove the first one."
            )
        functools.update_wrapper(self, module.forward, updated=())  # Trainer reads signatures

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the forward that this one replaced."""
        if self.previous:
            return self.previous(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self.forward if self.is_removed else self.run)(*args, **kwargs)

    def install(self, handle: Handle) -> None:
        vars(self.module)["forward"] = self
        handle.undo.callback(self._remove)

    def _remove(self) -> None:
        """Put the old forward back. If this one was wrapped since, it stays and passes calls on."""
        self.is_removed, attributes = True, vars(self.module)
        while isinstance(outer := attributes.get("forward"), Replacement) and outer.is_removed:
            if outer.previous:
                attributes["forward"] = outer.previous
            else:
                del attributes["forward"]


def replacements_of(module: torch.nn.Module) -> list[Replacement]:
    found, forward = [], vars(module).get("forward")
    while isinstance(forward, Replacement):
        found += [] if forward.is_removed else [forward]
        forward = forward.previous
    return found


def installed(replacement: Replacement) -> Handle:
    replacement.install(handle := Handle())
    return handle


def submodule(model: torch.nn.Module, path: str) -> torch.nn.Module:
    """The module at a path, with or without the names that wrappers such as DDP add."""
    if not isinstance(model, torch.nn.Module) or not isinstance(path, str):
        raise InspectorError(
            f"A model and the path of one of its modules are needed, not a {type(model).__name__} "
            f"and a {type(path).__name__}. An example is chunk_loss(model, 'lm_head')."
        )
    modules = dict(model.named_modules(remove_duplicate=False))
    names = names_for(path, modules)
    if len({id(modules[name]) for name in names}) == 1:
        return modules[names[0]]
    hint = f" It could be {' or '.join(names[:3])}." if names else suggestion(path, modules)
    raise InspectorError(
        f"{type(model).__name__} has no module {path!r}.{hint} Give a name from named_modules()."
    )


def names_for(path: str, names: Collection[str]) -> list[str]:
    """The names that a path can mean. A wrapper's shares a plain path with what it wraps."""
    if path in names:
        return [path]
    plain = plain_path(path)
    if same := [name for name in names if plain_path(name) == plain]:
        return [max(same, key=len)]
    return [name for name in names if plain_path(name).endswith(f".{plain}")]


def checked_tokens(tokens: int) -> int:
    if isinstance(tokens, bool) or not isinstance(tokens, int) or tokens < 1:
        raise InspectorError(f"A slice cannot have {tokens!r} tokens. Give a positive integer.")
    return tokens

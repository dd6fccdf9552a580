"""Importing a user's function, named as `file.py:function` or `package.module:function`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from inspector.results.errors import InspectorError, describe, listed, suggestion

_PARSERS = ("argparse", "optparse")
_PASS_CALLS_ALONG = ("torch", "inspector", "importlib", "_sitebuiltins", *_PARSERS)

turn_file: str | None = None  # of the task that this process does


def load_function(target: str, purpose: str, libraries: Collection[str] = ()) -> Callable[..., Any]:
    """Import the function that `target` names.

    For error messages, `purpose` says what kind of function to name, and `libraries` has the
    prefixes that the caller takes as well.
    """
    place, _, name = target.rpartition(":")  # a Windows path has a colon of its own
    if not place or not name.isidentifier():
        raise InspectorError(f"Cannot tell what the target {target!r} names. {_forms(libraries)}")
    with _alone(), no_arguments(place):
        module = _import(place, libraries)
    function = getattr(module, name, None)
    if not callable(function):
        known = [key for key, value in vars(module).items() if callable(value)]
        raise InspectorError(
            f"{place} has no function {name!r}.{suggestion(name, known)} {purpose}"
        )
    directory = os.getcwd()

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        os.chdir(directory)  # each call starts where the import ended, as a script's first would
        with _alone(), no_arguments(place):
            return function(*args, **kwargs)

    return call


def _alone() -> contextlib.AbstractContextManager[Any]:
    """Keep other tasks out of the user's code, where one could read a file that another writes."""
    if turn_file is None:
        return contextlib.nullcontext()
    import filelock

    return filelock.FileLock(turn_file)


@contextlib.contextmanager
def no_arguments(program: str) -> Iterator[None]:
    """Hide our command line from a user's code that parses it."""
    ours, sys.argv = sys.argv, [program]
    try:
        yield
    finally:
        sys.argv = ours


def exit_error(subject: str, error: SystemExit) -> InspectorError:
    """The error for a user's `sys.exit`, whose status of 0 would look like success."""
    frames = traceback.walk_tb(error.__traceback__)
    remedy = "Remove that exit, or put it under `if __name__ == '__main__':`."
    if any(frame.f_globals.get("__name__") in _PARSERS for frame, _ in frames):
        remedy = "It is given no command-line arguments, so give each of its options a default."
    return InspectorError(
        f"{subject} tried to end the program ({describe(error)}), at {_line_of(error)}. {remedy}"
    )


def is_file(place: str) -> bool:
    """Whether what precedes the colon is a path, and not a module's name."""
    return place.endswith(".py") or "/" in place or "\\" in place


def _forms(libraries: Collection[str]) -> str:
    forms = "file.py:function", "package.module:function", *(f"{x}:NAME" for x in libraries)
    return f"Write {listed(forms, 'or')}."


def _import(place: str, libraries: Collection[str]) -> Any:
    path = Path(place).expanduser()
    if is_file(place) and not path.is_file():
        raise InspectorError(
            f"There is no file {place}. Check the path, which starts at {Path.cwd()}."
        )
    # As under `python file.py` and `python -m`, the user's neighbouring modules can be imported.
    folder = str(path.resolve().parent if is_file(place) else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        return _import_file(path) if is_file(place) else importlib.import_module(place)
    except SystemExit as error:
        raise exit_error(f"Importing {place}", error) from error
    except Exception as error:
        if (
            isinstance(error, ModuleNotFoundError)
            and not is_file(place)
            and f"{place}.".startswith(f"{error.name}.")
        ):
            raise InspectorError(
                f"There is no module {place!r}.{suggestion(place, libraries)} {_forms(libraries)}"
            ) from error
        if is_file(place) and "relative import" in str(error):
            raise InspectorError(
                f"{place} is part of a package. Name it as package.module:function."
            ) from error
        where = "" if isinstance(error, SyntaxError) else f", at {_line_of(error)}"
        raise InspectorError(
            f"Importing {place} raised {describe(error)}{where}. Make it importable, with any "
            "script code under `if __name__ == '__main__':`."
        ) from error


def _import_file(path: Path) -> Any:
    name = path.stem if path.stem not in sys.modules else f"_inspected_{path.stem}"
    loader = importlib.machinery.SourceFileLoader(name, str(path.resolve()))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _line_of(error: BaseException) -> str:
    """The innermost line that is the user's."""
    frame, line = min(
        reversed(list(traceback.walk_tb(error.__traceback__))),
        key=lambda at: at[0].f_globals.get("__name__", "").partition(".")[0] in _PASS_CALLS_ALONG,
    )
    return f"{frame.f_code.co_filename}:{line}"

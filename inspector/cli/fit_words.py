"""Telling `fit`'s own words from a command's, and a command from a target."""

from __future__ import annotations

import os
import shlex
import shutil
from typing import Any

from typer.core import TyperCommand

from inspector.results.errors import InspectorError, listed

_IS_COMMAND = "inspector.fit.is_command"
_ONLY_COMMANDS = {"--gpu-count", "--rank", "--steps"}
_SHARED = set(
    "--gpu --gpu-memory --ranks --margin --vary --remedies --no-remedies --writable --out --html "
    "--imbalance --price --json --help".split()
)


def is_command(context: Any) -> bool:
    return context.meta[_IS_COMMAND]


class FitCommand(TyperCommand):
    """A target's options may follow it. What follows a command's first word is the command's."""

    # The types are click's, which some releases of typer import and others bundle.
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return self._parse(ctx, args)
        except InspectorError as error:  # an option's own check. Status 1 would be a verdict
            return ctx.fail(str(error))

    def _parse(self, ctx: Any, args: list[str]) -> list[str]:
        known = {
            name: not getattr(each, "is_flag", False)
            for each in self.get_params(ctx)
            if each.param_type_name == "option"
            for name in (*each.opts, *each.secondary_opts)
        }
        own, flags, rest = _leading_options(args, known)
        has_dashes = rest[:1] == ["--"]
        rest = rest[has_dashes:]
        if not rest or not flags <= known.keys():
            return super().parse_args(ctx, args)  # it says what is wrong
        # A lone word that is nothing here, such as a model's name, gets the error for targets.
        is_lone = not (has_dashes or _leading_options(rest[1:], known)[2] or _may_run(rest[0]))
        ctx.meta[_IS_COMMAND] = _begins_command(rest[0]) and not is_lone
        if not is_command(ctx):
            _, later, extra = _leading_options(rest[1:], known)
            if extra and later <= known.keys():
                ctx.fail(
                    f"A target is one word, and {extra[0]!r} follows it. Put -- before a command."
                )
            if wrong := sorted((flags | later) & _ONLY_COMMANDS):
                ctx.fail(f"Only a command takes {listed(wrong, 'and')}, and {rest[0]} is a target.")
            return super().parse_args(ctx, args)
        if wrong := sorted(flags - _SHARED - _ONLY_COMMANDS):
            vary = " To find an option's largest value, give --vary NAME." * ("--largest" in wrong)
            ctx.fail(
                f"Only a target (file.py:function, hf:NAME) takes {listed(wrong, 'and')}. "
                f"A command is run as it is, so put its own options after it.{vary}"
            )
        if not has_dashes and "--gpu" not in flags and (line := _with_gpu_first(own, rest)):
            ctx.fail(
                f"What follows {rest[0]} is its own, so put --gpu before it:\n  {line}\n"
                "For a function that builds a model, name a target as file.py:function."
            )
        return super().parse_args(ctx, [*own, "--", *rest])


def _leading_options(
    args: list[str], takes_value: dict[str, bool]
) -> tuple[list[str], set[str], list[str]]:
    """The options that the words begin with, their names, and the other words."""
    at, flags = 0, set()
    while at < len(args) and args[at].startswith("-") and args[at] not in ("--", "-m"):
        flags.add(args[at].partition("=")[0])
        at += 2 if takes_value.get(args[at]) else 1
    return args[:at], flags, args[at:]


def _begins_command(word: str) -> bool:
    """Every target has a colon. So may a whole line in quotes, or a variable's value."""
    if os.path.isfile(word) or word == "-m" or "=" in word.partition(":")[0]:
        return True
    path, colon, _ = word.rpartition(":")
    is_library = word.startswith(("hf:", "timm:", "torchvision:"))
    return not (is_library or (colon and (" " not in word or path.endswith(".py"))))


def _may_run(word: str) -> bool:
    is_script = os.path.isfile(word) or word.endswith((".py", ".sh"))
    return is_script or " " in word or bool(shutil.which(word))


def _with_gpu_first(own: list[str], command: list[str]) -> str | None:
    """The line to type, if the command has a --gpu that names one of ours."""
    for at, word in enumerate(command):
        given = command[at : at + 2] if word == "--gpu" else word.split("=", 1)
        if len(given) == 2 and given[0] == "--gpu" and not given[1][:1].isdigit():
            rest = command[:at] + command[at + 1 + (word == "--gpu") :]
            return shlex.join(["inspector", "fit", *given, *own, "--", *rest])
    return None

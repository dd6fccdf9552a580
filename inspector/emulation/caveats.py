"""Where an emulated GPU had to make something up, as notices."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from inspector.emulation.calls import KernelCall
from inspector.results.notices import Notice, notice, texts
from inspector.torch_compat.autograd import is_computing_gradients
from inspector.torch_compat.source_lines import current_line

_MAX_LINES = 4
_RNN_MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")


class Caveats:
    def __init__(self) -> None:
        self._supplied: dict[str, None] = {}  # lines, as an ordered set
        self.unsized: dict[str, str] = {}  # the first line of each kind of call

    def note_supplied(self) -> None:
        self._supplied[_line()] = None

    def note_unsized(self, call: KernelCall) -> None:
        name = _users_name(call)
        if name and name not in self.unsized:
            self.unsized[name] = _line()

    def supplied_notice(self) -> Notice | None:
        if not (lines := list(self._supplied)):
            return None
        first = ", ".join(lines[:_MAX_LINES])
        more = f" and {len(lines) - _MAX_LINES} more" if len(lines) > _MAX_LINES else ""
        return notice("supplied_values", sources=first + more)

    def notices(self) -> list[Notice]:
        return [*filter(None, [self.supplied_notice()]), *workspace_notices(self.unsized)]


def workspace_notices(first_lines: Mapping[str, str]) -> list[Notice]:
    """The notices for the kinds of call whose workspace is missing, given each one's first line."""
    if not first_lines:
        return []
    calls = ", ".join(f"{name} (first at {Path(line).name})" for name, line in first_lines.items())
    notices = [notice("missing_workspace", calls=calls)]
    if recurrent := [name for name in first_lines if name in _RNN_MODES]:
        notices.append(notice("missing_rnn_reserve", ops=" and ".join(recurrent)))
    return notices


def _line() -> str:
    return "backward" if is_computing_gradients() else Path(current_line()).name


def _users_name(call: KernelCall) -> str | None:
    """The name by which users know a call. None for a backward, which its forward stands for."""
    name, arguments = call.operator.name, call.arguments
    if "backward" in name or name == "_cudnn_init_dropout_state":
        return None
    if name == "convolution":
        kind = "conv_transpose" if arguments["transposed"] else "conv"
        return f"{kind}{arguments['weight'].dim() - 2}d"
    if name == "_cudnn_rnn":
        return _RNN_MODES[arguments["mode"]]
    if "attention" in name:
        return "scaled_dot_product_attention"
    return name.lstrip("_").removeprefix("cudnn_").removesuffix("_ex")


_COLLECTING = [Caveats()]  # the first has those that no result took


def current() -> Caveats:
    return _COLLECTING[-1]


@contextlib.contextmanager
def collected() -> Iterator[Caveats]:
    """The block's caveats go here and nowhere else. There are none without an emulated GPU."""
    caveats = Caveats()
    try:
        _COLLECTING.append(caveats)
        yield caveats
    finally:
        _COLLECTING.remove(caveats)


def ignored() -> contextlib.AbstractContextManager[object]:
    """Drop the caveats of Inspector's own use of the device, which decides nothing in a step."""
    return collected()


def print_uncollected() -> None:
    for text in texts(_COLLECTING[0].notices()):
        print(f"inspector: {text}", file=sys.stderr)

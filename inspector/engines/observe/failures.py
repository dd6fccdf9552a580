"""What to tell a user whose script has failed, beside its own traceback."""

from __future__ import annotations

import errno
import os
import sys
import traceback

from inspector import sandbox
from inspector.emulation import emulated_count, emulated_gpu
from inspector.emulation.packages.missing import missing_package_note
from inspector.jobs.process import Signalled
from inspector.results.errors import InspectorError, causes_of

_WITHOUT_GPU = ("no NVIDIA driver", "No CUDA GPUs are available")  # in torch's errors
_NO_GPU = "the script needs a GPU. To emulate one, put --gpu NAME before the script."
_TOO_FEW_GPUS = ("invalid device ordinal", "But your machine only has")  # torch's, and Lightning's
_MORE_GPUS = "the number of emulated GPUs is {count}. For more, add --ranks N or --gpu-count N."
# A read-only disk, a colleague's file that an overlay cannot copy, and a folder that is a mount.
_SANDBOX_ERRORS = (errno.EROFS, errno.EOVERFLOW, errno.EBUSY, errno.EACCES)
_NOT_WRITABLE = "if the sandbox refused that, --writable FOLDER lets the real write through."


def own_error(error: BaseException | None) -> InspectorError | None:
    """Inspector's own error, even if a library has wrapped it."""
    return next((each for each in causes_of(error) if isinstance(each, InspectorError)), None)


def print_traceback(error: BaseException | None) -> None:
    if isinstance(error, Signalled):
        if error.stack:
            lines = ["Traceback (most recent call last):\n", *traceback.format_list(error.stack)]
            print(*lines, error, sep="", file=sys.stderr)
    elif error and not (own_error(error) or isinstance(error, SystemExit)):
        sys.excepthook(type(error), error, error.__traceback__)


def notes_on(error: BaseException | None) -> tuple[str, ...]:
    causes, notes = [] if own_error(error) else causes_of(error), []
    if any(words in str(each) for each in causes for words in _WITHOUT_GPU):
        notes.append(_NO_GPU)
    if emulated_gpu() and any(words in str(each) for each in causes for words in _TOO_FEW_GPUS):
        notes.append(_MORE_GPUS.format(count=emulated_count()))
    if causes and error and (note := missing_package_note(error)):
        notes.append(note)
    if sandbox.current() and any(map(_may_be_the_sandboxs, causes)):
        notes.append(_NOT_WRITABLE)
    return tuple(notes)


def _may_be_the_sandboxs(error: BaseException) -> bool:
    """Whether an error quotes an errno of the sandbox. Compiled code raises no `OSError`."""
    text = str(error)
    return "--writable" not in text and any(os.strerror(each) in text for each in _SANDBOX_ERRORS)

"""C source for all the calls into NVIDIA's libraries that `csrc/` does not answer.

They are read from the headers that came with torch, so they suit its version of CUDA. NVML has
no header there, so its calls are read from pynvml.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

HEADERS = (
    *("cuda.h", "cuda_runtime_api.h", "cublas_api.h", "cublasLt.h", "cufft.h", "cufftXt.h"),
    *("cusolverDn.h", "cusparse.h", "cudnn_graph.h", "cudnn_ops.h", "cudnn_cnn.h", "cudnn_adv.h"),
)
_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_NAME = re.compile(r"\bcu(?:da|blas|dnn|fft|solver|sparse)?[A-Z]\w*")
_LIBRARY_PROTOTYPE = re.compile(r"\b(cu(?:blas|dnn|fft|solver|sparse)[A-Z]\w*)\s*\(([^()]*)\)\s*;")
# Torch chooses kernels by these, and the real libraries answer them without a GPU.
_LEFT_REAL = re.compile(r"cu(?:blas|dnn|fft|solver|sparse)\w*Get(?:\w*Version|Property)$")
_NUMBER_RESULT = re.compile(r"(?:size_t|int)\s*\*\s*\w*(?:work|size|info)\w*", re.IGNORECASE)
_HANDLE_RESULT = re.compile(r"\w+_t\s*\*\s*\w+")
_FLOAT_BY_VALUE = re.compile(r"(?:const )?(?:float|double) \w+")
_NVML_CALL = re.compile(r"""GetFunctionPointer\(["'](nvml\w+)""")


def stub_source(headers: Iterable[Path]) -> str:
    """A weak definition of each function, so that those in `csrc/` take their place."""
    text = _COMMENT.sub("", "\n".join(path.read_text("latin-1") for path in headers))
    bodies = {
        name: body
        for name, parameters in _LIBRARY_PROTOTYPE.findall(text)
        if (body := _definition(name, [" ".join(each.split()) for each in parameters.split(",")]))
    }
    lines = ['#include "emulator.h"', "static int succeed(void) { return OK; }"]
    for name in sorted(set(_NAME.findall(text))):
        if name in bodies:
            lines.append(f"__attribute__((weak)) int {name}{bodies[name]}")
        elif not _LEFT_REAL.match(name):
            lines.append(f'int {name}(void) __attribute__((weak, alias("succeed")));')
    return "\n".join(lines)


def nvml_stub_source(bindings: str) -> str:
    """A weak definition of each function that the bindings call, which answers NOT_SUPPORTED."""
    lines = ["static int unsupported(void) { return 3; }"]
    for name in sorted(set(_NVML_CALL.findall(bindings))):
        lines.append(f'int {name}(void) __attribute__((weak, alias("unsupported")));')
    return "\n".join(lines)


def _definition(name: str, parameters: list[str]) -> str | None:
    """A body for a function whose caller would otherwise read an unset size, status or handle."""
    if "Create" in name and _HANDLE_RESULT.fullmatch(parameters[0]):
        return "(void **handle) { return inspector_new_handle(handle); }"
    declared, statements = [], []
    for index, parameter in enumerate(parameters):
        if _NUMBER_RESULT.fullmatch(parameter):
            declared.append(f"{parameter.partition('*')[0]} *a{index}")
            statements.append(f"if (a{index} && !on_device(a{index})) *a{index} = 0;")
        else:  # only the kind of register matters
            declared.append(
                f"{'double' if _FLOAT_BY_VALUE.fullmatch(parameter) else 'long'} a{index}"
            )
    if not statements:
        return None
    body = " ".join([*statements, "inspector_unsized_calls++;", "return OK;"])
    return f"({', '.join(declared)}) {{ {body} }}"

"""The catalogue of GPUs on one screen."""

from __future__ import annotations

import re
from typing import Any

from inspector.present.screen import text
from inspector.present.screen.text import Numeric
from inspector.results.sizes import format_size


def gpu_parts(gpus: list[dict[str, Any]]) -> text.Parts:
    cells = [
        {
            "name": gpu["name"],
            "device": re.sub("NVIDIA |GeForce |Tesla ", "", gpu["device_name"]),
            Numeric("memory"): format_size(gpu["memory_bytes"]),
            Numeric("context"): format_size(gpu["context_bytes"]),
            "capability": "{}.{}".format(*gpu["capability"]),
            Numeric("SMs"): str(gpu["multiprocessors"]),
            Numeric("GB/s"): f"{gpu['bytes_per_second'] / 1e9:,.0f}",
            "TFLOPS": " / ".join(
                f"{gpu[f'{kind}_flops'] / 1e12:,.0f}" for kind in ("float32", "tf32", "half")
            ),
        }
        for gpu in gpus
    ]
    return [
        {"GPUs for --gpu": cells},
        "A step can use the memory less the allowance for the CUDA context. TFLOPS are for "
        "float32, TF32 and 16 bits. --json also gives the source of each figure.",
    ]

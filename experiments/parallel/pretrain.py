"""Megatron-LM's pretrain_gpt.py, from the working folder, with the stand-ins for its kernels."""

import runpy
import sys

from experiments.parallel import stand_ins

if __name__ == "__main__":
    stand_ins.install()
    sys.modules["transformers"] = None  # Megatron can do without, and it is slow to import
    sys.path.insert(0, ".")
    runpy.run_path("pretrain_gpt.py", run_name="__main__")

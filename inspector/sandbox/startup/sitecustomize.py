"""Python imports this at start-up in a process whose parent is sandboxed, emulating or watched."""

import importlib.machinery
import importlib.util
import os
import sys


def _follow_parent(package: str) -> None:
    # By its path, because this may be another environment's Python. Emulation needs only torch.
    spec = importlib.util.spec_from_file_location("inspector", os.path.join(package, "__init__.py"))
    assert spec and spec.loader
    sys.modules["inspector"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    try:
        importlib.import_module("inspector.sandbox").join_parent()
        importlib.import_module("inspector.emulation").emulate_as_parent_does()
        if "INSPECTOR_WATCH" in os.environ:
            importlib.import_module("inspector.engines.observe.followed").follow()
    except module.InspectorError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        os._exit(1)  # Python would report an exception here and go on, without the emulation


def _run_hidden_sitecustomize(folder: str) -> None:
    others = [path for path in sys.path if path != folder]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    _folder = os.path.dirname(__file__)
    if sys.hexversion >= 0x030B0000:  # an older Python is some tool's own, and cannot import us
        _follow_parent(os.path.dirname(os.path.dirname(_folder)))
    _run_hidden_sitecustomize(_folder)

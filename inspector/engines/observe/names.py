"""The names of modules, with or without the levels that wrappers add."""

from __future__ import annotations

from collections.abc import Iterator

from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from inspector.torch_compat import distributed


def named_modules(root: Module, prefix: str, is_plain: bool) -> Iterator[tuple[str, Module]]:
    """All modules by name. A plain name is from before wrapping, so a wrapper shares it."""
    known: dict[str, tuple[str, Module]] = {}
    for path, module in root.named_modules(prefix=prefix):
        name = path
        if is_plain and module is not root:
            outer_path, _, attribute = path.rpartition(".")
            outer_name, outer = known.get(outer_path, (outer_path, root))
            name = outer_name if _wraps(outer, attribute) else joined(outer_name, attribute)
        known[path] = name, module
        yield name, module


def module_types(root: Module, is_plain: bool) -> dict[str, str]:
    return {name: _type_name(module) for name, module in named_modules(root, "", is_plain)}


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _wraps(outer: Module, attribute: str) -> bool:
    if attribute == "module":
        is_engine = distributed.is_instance(outer, "deepspeed", "DeepSpeedEngine")
        return is_engine or isinstance(outer, DistributedDataParallel | DataParallel)
    return attribute in distributed.WRAPPED_MODULES


def _type_name(module: Module) -> str:
    """The name of a module's class, as it was before FSDP2 gave it a subclass."""
    name = type(module).__name__
    return name.removeprefix("FSDP") if distributed.is_fsdp(module) else name

"""transformers finds flash_attn once a model is asked to use it, or a check insists on it."""

from __future__ import annotations

from typing import Any

from inspector.emulation.packages.checks import insists
from inspector.emulation.packages.fallbacks import has_fallback
from inspector.emulation.packages.flash_attn import finder
from inspector.patching import Function, replace_on_import

_IMPLEMENTATION = "flash_attention_2"
_HUB_KERNELS = ("kernels-community/flash-attn", "kernels-community/flash-attn2")
_is_requested = False


def install() -> None:
    checks, auto = "transformers.utils.import_utils", "transformers.models.auto.auto_factory"
    models = "transformers.modeling_utils:PreTrainedModel"
    replace_on_import(
        {
            f"{checks}:is_flash_attn_2_available": _is_available,
            f"{checks}:is_flash_attn_greater_or_equal": _is_at_least,
            # A model's own code looks for the package as it is imported, before it is built.
            f"{auto}:_BaseAutoModelClass.from_pretrained": _noting_request,
            f"{auto}:_BaseAutoModelClass.from_config": _noting_request,
            f"{models}._check_and_adjust_attn_implementation": _noting_request,
            "transformers.modeling_flash_attention_utils:_lazy_imports": _noting_request,
            "transformers.integrations.hub_kernels:get_kernel": _get_kernel,
        }
    )


def _noting_request(original: Function, *args: Any, **kwargs: Any) -> Any:
    global _is_requested
    if not _is_requested and any(map(_asks_for_it, (*args, *kwargs.values()))):
        _is_requested = not has_fallback()
    return original(*args, **kwargs)


def _asks_for_it(argument: object) -> bool:
    """It may be an implementation's name, one for each part of a model, or a configuration."""
    asked = getattr(argument, "_attn_implementation", argument)
    names = asked.values() if isinstance(asked, dict) else [asked]
    return any(isinstance(name, str) and name.endswith(_IMPLEMENTATION) for name in names)


def _is_available(original: Function, *args: Any, **kwargs: Any) -> bool:
    global _is_requested
    if _is_requested or original(*args, **kwargs):
        return True
    _is_requested = insists(False)
    return _is_requested


def _is_at_least(original: Function, library_version: str) -> bool:
    from packaging.version import Version  # transformers depends on it

    if _is_requested and not original("0"):
        return Version(finder.VERSION) >= Version(library_version)
    return original(library_version)


def _get_kernel(original: Function, kernel_name: str, *args: Any, **kwargs: Any) -> Any:
    """The Hub has builds of the same kernels, for some releases of torch."""
    try:
        return original(kernel_name, *args, **kwargs)
    except Exception:
        if kernel_name not in _HUB_KERNELS or has_fallback():
            raise
    return finder.stand_in()

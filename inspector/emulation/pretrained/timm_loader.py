"""timm's `pretrained=True` without a download."""

from __future__ import annotations

import contextvars
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor

from inspector.emulation.pretrained import checkpoints, construction, downloads, loads
from inspector.patching import Function, replace

_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".tar", ".ckpt")
_POINTER_BYTES = 1024  # the most that Git LFS leaves in the place of a file


class _NotHereError(Exception):
    """The weights would have to be downloaded, from the place that it names."""

    is_online = True


class _NotInFolderError(_NotHereError):
    is_online = False


_IS_LOADING = contextvars.ContextVar("is_loading", default=False)


def install(builder: ModuleType) -> None:
    replace(builder, "build_model_with_cfg", _build)
    replace(builder, "load_pretrained", _load_pretrained)
    replace(builder, "load_state_dict_from_path", _while_loading(_from_folder))
    replace(builder, "load_state_dict_from_url", _while_loading(_from_url))
    hub = sys.modules["timm.models._hub"]
    replace(hub, "hf_hub_download", _while_loading(_from_hub))
    replace(hub, "download_url_to_file", _while_loading(_refuse))


def _while_loading(handler: Function) -> Function:
    def call(original: Function, /, *args: Any, **options: Any) -> Any:
        if _IS_LOADING.get():
            return handler(original, *args, **options)
        return original(*args, **options)

    return call


def _build(original: Function, /, *args: Any, **options: Any) -> Any:
    if not inspect.signature(original).bind(*args, **options).arguments["pretrained"]:
        return original(*args, **options)
    with construction.real_up_to(0):  # the initial values will be replaced
        return original(*args, **options)


def _load_pretrained(original: Function, model: Any, /, *args: Any, **options: Any) -> None:
    token = _IS_LOADING.set(True)
    with loads.loading(None):
        try:
            original(model, *args, **options)
        except _NotHereError as missing:
            checkpoints.make_blank(model)
            if missing.is_online:
                twin = checkpoints.blank_copy(model)

                def load() -> dict[str, Tensor]:
                    original(twin, *args, **options)
                    return twin.state_dict()

                downloads.offer(str(missing), model, load)
        finally:
            _IS_LOADING.reset(token)


def _from_hub(original: Function, repo_id: str, filename: str, **options: Any) -> Any:
    """timm tries safetensors first, and goes on to torch's format after the Hub's own error."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    class NotCachedError(LocalEntryNotFoundError, _NotHereError):
        pass

    try:
        return original(repo_id, filename, **options | {"local_files_only": True})
    except LocalEntryNotFoundError:
        raise NotCachedError(repo_id) from None


def _from_url(original: Function, url: str, /, *args: Any, **options: Any) -> Any:
    if not downloads.is_in_torch_hub(url, options.get("model_dir")):
        raise _NotHereError(url)
    return original(url, *args, **options)


def _refuse(_: Function, url: str, /, *args: Any, **options: Any) -> None:
    raise _NotHereError(url)


def _from_folder(original: Function, path: Any, /, *args: Any, **options: Any) -> Any:
    files = [each for each in Path(path).iterdir() if each.suffix in _SUFFIXES]
    if not any(each.stat().st_size > _POINTER_BYTES for each in files):
        raise _NotInFolderError(path)
    return original(path, *args, **options)

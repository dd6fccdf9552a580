"""The places in diffusers' loaders, private ones among them, where the weights are left out."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import sys
from types import ModuleType
from typing import Any

from inspector.emulation.pretrained import checkpoints, downloads, loads, quantized
from inspector.emulation.pretrained.loads import PretrainedLoad, during_load
from inspector.emulation.pretrained.propagation import Propagation
from inspector.patching import Function, replace

_MISSING = "missing.safetensors"  # the loader insists on a file's name
_NEEDED = {"model", "state_dict", "resolved_model_file", "loaded_keys", "device_map"}


def install(modeling_utils: ModuleType) -> None:
    steps = {
        "_fetch_index_file": _find_index,
        "_fetch_index_file_legacy": _find_index,
        "_get_checkpoint_shard_files": _find_shards,
        "_get_model_file": _find_file,
        "load_state_dict": _read_file,
        "ModelMixin._load_pretrained_model": _load_weights,
    }
    if not is_known(modeling_utils):
        replace(modeling_utils, "ModelMixin.from_pretrained", _with_real_weights)
        return
    for name, handler in steps.items():
        replace(modeling_utils, name, during_load(handler))
    replace(modeling_utils, "ModelMixin.from_pretrained", _from_pretrained)


def is_known(modeling_utils: ModuleType) -> bool:
    last_step = getattr(modeling_utils.ModelMixin, "_load_pretrained_model", None)
    return last_step is not None and set(inspect.signature(last_step).parameters) >= _NEEDED


def _with_real_weights(original: Function, /, *args: Any, **options: Any) -> Any:
    loads.tell(
        f"from_pretrained reads the real weights with diffusers "
        f"{sys.modules['diffusers'].__version__}, whose loader is not known. Install 0.44."
    )
    return original(*args, **options)


def _from_pretrained(original: Function, cls: type, /, *args: Any, **options: Any) -> Any:
    name = args[0] if args else options.pop("pretrained_model_name_or_path")
    # These two read the files in ways of their own.
    is_special = options.get("use_flashpack") or options.get("parallel_config")
    load = None if is_special else PretrainedLoad(str(name))
    with loads.loading(load):
        result = original(cls, name, **options)
        if load and load.lacks_files:
            model = result[0] if isinstance(result, tuple) else result
            again = functools.partial(_from_pretrained, original, cls)
            downloads.offer_again(model, again, load.name, options)
    return result


def _stay_local(arguments: dict[str, Any]) -> None:
    if not downloads.IS_WANTED.get():
        arguments["local_files_only"] = True
        if "force_download" in arguments:
            arguments["force_download"] = False


def _find_index(load: PretrainedLoad, arguments: dict[str, Any], run: Function) -> Any:
    """An index counts only with all of its shards."""
    _stay_local(arguments)
    index = run()
    if downloads.IS_WANTED.get() or index is None or not index.is_file():
        return index
    shards = set(json.loads(index.read_text())["weight_map"].values())
    is_whole = all(checkpoints.is_readable(str(index.with_name(each))) for each in shards)
    return index if is_whole else None


def _find_shards(load: PretrainedLoad, arguments: dict[str, Any], run: Function) -> Any:
    _stay_local(arguments)
    files, index = run()
    load.files = list(files)
    return files, index


def _find_file(load: PretrainedLoad, arguments: dict[str, Any], run: Function) -> Any:
    """The loader asks for safetensors and then for torch's format, and logs the first failure."""
    _stay_local(arguments)
    name = arguments["weights_name"]
    for arguments["weights_name"] in dict.fromkeys([name, name.replace(".safetensors", ".bin")]):
        with contextlib.suppress(OSError):
            if checkpoints.is_readable(path := str(run())):
                load.files = [path]
                return path
    if downloads.IS_WANTED.get():
        raise OSError(f"{load.name} has no {name}, or the Hub cannot be reached")
    return _MISSING


def _read_file(load: PretrainedLoad, arguments: dict[str, Any], run: Function) -> Any:
    """`_load_weights` does, once it has the model, and so knows the buffers."""
    return {}


def _load_weights(load: PretrainedLoad, arguments: dict[str, Any], run: Function) -> Any:
    loads.CURRENT.set(None)
    model, quantizer = arguments["model"], arguments.get("hf_quantizer")
    if load.files:
        tensors = checkpoints.from_files(load.files, checkpoints.buffer_names(model))
        if len(load.files) == 1:
            model._fix_state_dict_keys_on_load(tensors)
    elif "disk" in (arguments["device_map"] or {}).values():
        raise load.refuse_disk()
    elif quantizer and quantizer.pre_quantized:
        # The loader moves them to the GPU in the order of a safetensors file.
        stored = quantized.of_diffusers(load, model, quantizer).items()
        tensors = dict(sorted(stored, key=lambda item: (-item[1].element_size(), item[0])))
    else:
        tensors = dict(sorted(checkpoints.like_model(model).items()))
    arguments.update(state_dict=tensors, loaded_keys=list(tensors))
    if "is_parallel_loading_enabled" in arguments:
        arguments["is_parallel_loading_enabled"] = False
    with Propagation():
        return run()

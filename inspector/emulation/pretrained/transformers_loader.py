"""The places in transformers' loader, private ones among them, where the weights are left out."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import transformers

from inspector.emulation.pretrained import (
    checkpoints,
    conversions,
    downloads,
    loads,
    placeholders,
    quantized,
)
from inspector.emulation.pretrained.loads import PretrainedLoad, during_load, tell
from inspector.emulation.pretrained.propagation import Propagation
from inspector.patching import Function, replace, replace_on_import, variables_set


def install(modeling_utils: ModuleType) -> None:
    steps = {
        "_get_resolved_checkpoint_files": _find_files,
        "_get_dtype": _choose_dtype,
        "PreTrainedModel._load_pretrained_model": _load_weights,
    }
    known = {*vars(modeling_utils), *vars(modeling_utils.PreTrainedModel)}
    if not transformers.__version__.startswith("5.") or any(
        name.rpartition(".")[2] not in known for name in steps
    ):
        replace(modeling_utils, "PreTrainedModel.from_pretrained", _with_real_weights)
        return
    for name, handler in steps.items():
        replace(modeling_utils, name, during_load(handler))
    replace(modeling_utils, "PreTrainedModel.from_pretrained", _from_pretrained)
    replace(
        modeling_utils,
        "PreTrainedModel.resize_token_embeddings",
        functools.partial(conversions.convert, _weights_above=placeholders.SMALL_BYTES),
    )
    # Some releases convert each weight here, even one that needs no initialising.
    replace(modeling_utils, "PreTrainedModel.initialize_weights", conversions.convert)
    replace_on_import(
        {
            "transformers.quantizers.base:HfQuantizer.preprocess_model": during_load(_quantize),
            "transformers.configuration_utils:PreTrainedConfig.get_config_dict": _refuse_gguf,
        }
    )
    quantized.explain_missing_kernels()


def _with_real_weights(original: Function, /, *args: Any, **options: Any) -> Any:
    tell(
        f"from_pretrained reads the real weights with transformers {transformers.__version__}, "
        "whose loader is not known. It reads only their shapes with 5.0 to 5.27."
    )
    return original(*args, **options)


def _from_pretrained(original: Function, cls: type, /, *args: Any, **options: Any) -> Any:
    if _would_fetch_kernels(options):
        options["use_kernels"] = False
        tell(
            "the model runs without the kernels that transformers would fetch from the Hub, which "
            "can save some memory. Pass use_kernels=True to from_pretrained to fetch them."
        )
    has_weights = options.get("state_dict") is not None or options.get("gguf_file")
    load = None if has_weights else PretrainedLoad()
    with loads.loading(load):
        result = _refuse_gguf(original, cls, *args, **options)
        if load and load.lacks_files:
            options.pop("pretrained_model_name_or_path", None)

            def again(name: str, **options: Any) -> Any:
                return _from_pretrained(original, cls, name, *args[1:], **options)

            model = result[0] if isinstance(result, tuple) else result
            downloads.offer_again(model, again, load.name, options)
    return result


def _would_fetch_kernels(options: dict[str, Any]) -> bool:
    """Whether transformers would fetch kernels unasked, so that a step fails without a network."""
    is_chosen = options.get("use_kernels") is not None or options.get("kernel_config") is not None
    is_default = callable(getattr(transformers.modeling_utils, "_kernels_enabled", None))
    return is_default and not is_chosen and "USE_HUB_KERNELS" not in os.environ


def _refuse_gguf(original: Function, /, *args: Any, **options: Any) -> Any:
    if (name := options.get("gguf_file")) and not _is_on_this_machine(name, args, options):
        raise PretrainedLoad(name).refuse(
            "a GGUF file has the config and the weights in one",
            "Download it, or name the model that it was made from and leave out gguf_file",
        )
    return original(*args, **options)


def _is_on_this_machine(file: str, args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    model = args[1] if len(args) > 1 else options.get("pretrained_model_name_or_path")
    where = {
        name: options[name] for name in ("cache_dir", "revision", "subfolder") if name in options
    }
    with contextlib.suppress(OSError):
        return os.path.isfile(file) or bool(
            transformers.utils.cached_file(str(model), file, local_files_only=True, **where)
        )
    return False


def _find_files(load: PretrainedLoad, arguments: dict[str, Any], run: Function) -> Any:
    if arguments["pretrained_model_name_or_path"] is None:
        return run()
    load.name = str(arguments["pretrained_model_name_or_path"])
    if downloads.IS_WANTED.get():
        load.files, index = run()
        return load.files, index
    offline = {"local_files_only": True, "force_download": False}
    arguments["download_kwargs"] = (arguments.get("download_kwargs") or {}) | offline
    arguments["is_remote_code"] = True  # or it may ask the Hub to convert the files
    with contextlib.suppress(OSError):
        files, index = run()
        if all(map(checkpoints.is_readable, files)):
            load.files = list(files)
            return files, index
    load.stored_dtype = _stored_dtype(load.name, arguments["download_kwargs"])
    return None, None


def _stored_dtype(name: str, where: dict[str, Any]) -> torch.dtype | None:
    """From config.json, since the script's `dtype` has replaced that of the loader's config."""
    try:
        config = json.loads(
            Path(transformers.utils.cached_file(name, "config.json", **where)).read_bytes()
        )
    except (OSError, TypeError):  # the script has passed a config of its own
        return None
    dtype = getattr(torch, str(config.get("dtype") or config.get("torch_dtype")), None)
    return dtype if isinstance(dtype, torch.dtype) else None


def _choose_dtype(load: PretrainedLoad, arguments: dict[str, Any], run: Function) -> Any:
    if not load.lacks_files:
        return run()
    if arguments["dtype"] == "auto" and getattr(arguments["config"], "dtype", None) is None:
        tell(
            f"the config of {load.name} has no dtype, so float32 is assumed. Pass dtype to choose."
        )
        arguments["dtype"] = torch.float32
    return run()


def _quantize(load: PretrainedLoad, arguments: dict[str, Any], run: Function) -> Any:
    """Take the stored shapes here, where the quantizer changes the model's layers."""
    quantizer, model = arguments["self"], arguments["model"]
    if not load.lacks_files:
        return run()
    if quantizer.pre_quantized:
        load.tensors = quantized.of_transformers(load, model, quantizer, run)
        return None
    load.tensors = checkpoints.as_stored(model, checkpoints.from_model(model))
    return run()


def _load_weights(load: PretrainedLoad, arguments: dict[str, Any], run: Function) -> Any:
    loads.CURRENT.set(None)
    if not load.name:
        return run()
    model, settings = arguments["model"], arguments["load_config"]
    if "disk" in (settings.device_map or {}).values():
        if load.files:
            return run()
        raise load.refuse_disk()
    if load.files:
        names = checkpoints.buffer_names(model)
        tensors = checkpoints.from_files(arguments["checkpoint_files"], names)
    else:
        tensors = load.tensors or checkpoints.as_stored(model, checkpoints.from_model(model))
    load.tensors = None
    arguments.update(state_dict=tensors, checkpoint_files=None)
    # Dequantizing on the CPU fills an empty tensor.
    is_packed = settings.hf_quantizer and settings.hf_quantizer.pre_quantized
    above = placeholders.SMALL_BYTES if is_packed else None
    # With no disk to wait for, the loader's threads would run too far ahead of it.
    with variables_set({"HF_DEACTIVATE_ASYNC_LOAD": "1"}), Propagation(weights_above=above):
        return run()

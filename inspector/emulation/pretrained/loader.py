"""The places in transformers' loader, private ones among them, where the weights are left out."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import os
import sys
import threading
from types import ModuleType
from typing import Any

import torch
import transformers

from inspector.emulation.pretrained import checkpoints, on_demand, placeholders
from inspector.emulation.pretrained.propagation import Propagation
from inspector.patching import Function, replace, replace_on_import, variables_set
from inspector.results.errors import InspectorError

_CONVERSIONS = ("to", "cuda", "type", "half", "bfloat16", "float", "double")


@dataclasses.dataclass
class _Load:
    """One call of `from_pretrained`, until its model has weights."""

    name: str = ""
    files: list[str] = dataclasses.field(default_factory=list)  # if all are on this machine
    unquantized: dict[str, torch.Tensor] | None = None

    def refuse(self, reason: str, remedy: str) -> InspectorError:
        return InspectorError(f"Cannot load {self.name} without its weights: {reason}. {remedy}.")


_LOAD: contextvars.ContextVar[_Load | None] = contextvars.ContextVar("load", default=None)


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
        replace(modeling_utils, name, _during_load(handler))
    replace(modeling_utils, "PreTrainedModel.from_pretrained", _from_pretrained)
    replace(
        modeling_utils,
        "PreTrainedModel.resize_token_embeddings",
        functools.partial(_convert, _makes_weights=True),
    )
    # Some releases convert each weight here, even one that needs no initialising.
    replace(modeling_utils, "PreTrainedModel.initialize_weights", _convert)
    replace_on_import(
        {
            "transformers.quantizers.base:HfQuantizer.preprocess_model": _during_load(_quantize),
            "transformers.configuration_utils:PreTrainedConfig.get_config_dict": _refuse_gguf,
        }
    )
    for name in (*(f"Module.{each}" for each in _CONVERSIONS), "Parameter.__deepcopy__"):
        replace(torch.nn, name, _convert)
    # FSDP and DeepSpeed have moved the weights by then, in ways of their own.
    replace(torch.optim, "Optimizer.__init__", _after_update)
    replace(threading, "Thread.run", _after_update)


def _during_load(handler: Function) -> Function:
    """The handler gets the load, and the arguments by name. An adapter is read as usual."""

    def call(original: Function, /, *args: Any, **options: Any) -> Any:
        if not (load := _LOAD.get()):
            return original(*args, **options)
        bound = inspect.signature(original).bind(*args, **options)
        return handler(load, bound.arguments, lambda: original(*bound.args, **bound.kwargs))

    return call


def _with_real_weights(original: Function, /, *args: Any, **options: Any) -> Any:
    _tell(
        f"from_pretrained reads the real weights with transformers {transformers.__version__}, "
        "whose loader is not known. It reads only their shapes with 5.0 to 5.27."
    )
    return original(*args, **options)


def _from_pretrained(original: Function, /, *args: Any, **options: Any) -> Any:
    if _would_fetch_kernels(options):
        options["use_kernels"] = False
        _tell(
            "the model runs without the kernels that transformers would fetch from the Hub, which "
            "can save some memory. Pass use_kernels=True to from_pretrained to fetch them."
        )
    has_weights = options.get("state_dict") is not None or options.get("gguf_file")
    token = _LOAD.set(None if has_weights else _Load())
    try:
        return _refuse_gguf(original, *args, **options)
    finally:
        _LOAD.reset(token)
        on_demand.update()


def _would_fetch_kernels(options: dict[str, Any]) -> bool:
    """Whether transformers would fetch kernels unasked, so that a step fails without a network."""
    is_chosen = options.get("use_kernels") is not None or options.get("kernel_config") is not None
    is_default = callable(getattr(transformers.modeling_utils, "_kernels_enabled", None))
    return is_default and not is_chosen and "USE_HUB_KERNELS" not in os.environ


def _refuse_gguf(original: Function, /, *args: Any, **options: Any) -> Any:
    if (name := options.get("gguf_file")) and not _is_on_this_machine(name, args, options):
        raise _Load(name).refuse(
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


def _find_files(load: _Load, arguments: dict[str, Any], run: Function) -> Any:
    if arguments["pretrained_model_name_or_path"] is None:
        return run()
    load.name = str(arguments["pretrained_model_name_or_path"])
    offline = {"local_files_only": True, "force_download": False}
    arguments["download_kwargs"] = (arguments.get("download_kwargs") or {}) | offline
    arguments["is_remote_code"] = True  # or it may ask the Hub to convert the files
    with contextlib.suppress(OSError):
        files, index = run()
        if all(map(checkpoints.is_readable, files)):
            load.files = list(files)
            return files, index
    return None, None


def _choose_dtype(load: _Load, arguments: dict[str, Any], run: Function) -> Any:
    quantizer = arguments.get("hf_quantizer")
    if load.files or not load.name:
        return run()
    if quantizer and quantizer.pre_quantized:
        raise load.refuse(
            "it is stored quantized, and only its files have the shapes",
            "Download them, or name the unquantized model and pass a quantization_config",
        )
    if arguments["dtype"] == "auto" and getattr(arguments["config"], "dtype", None) is None:
        _tell(
            f"the config of {load.name} has no dtype, so float32 is assumed. Pass dtype to choose."
        )
        arguments["dtype"] = torch.float32
    return run()


def _quantize(load: _Load, arguments: dict[str, Any], run: Function) -> Any:
    """Take the unquantized shapes, before the quantizer changes the model's layers."""
    if load.name and not load.files:
        load.unquantized = checkpoints.from_model(arguments["model"])
    return run()


def _load_weights(load: _Load, arguments: dict[str, Any], run: Function) -> Any:
    _LOAD.set(None)
    if not load.name:
        return run()
    model, settings = arguments["model"], arguments["load_config"]
    if "disk" in (settings.device_map or {}).values():
        if load.files:
            return run()
        raise load.refuse(
            "the device_map puts some on the disk, as 'auto' does with what fits neither on the "
            "GPU nor in this machine's RAM",
            "Choose a larger GPU, or pass max_memory with the RAM of the machine that you will use",
        )
    if load.files:
        # Some quantizers keep weights in buffers.
        names = [] if settings.hf_quantizer else [name for name, _ in model.named_buffers()]
        buffers = {name.rpartition(".")[2] for name in names}
        tensors = checkpoints.from_files(arguments["checkpoint_files"], buffers)
    else:
        tensors = load.unquantized or checkpoints.from_model(model)
    arguments.update(state_dict=tensors, checkpoint_files=None)
    # With no disk to wait for, the loader's threads would run too far ahead of it.
    with variables_set({"HF_DEACTIVATE_ASYNC_LOAD": "1"}), Propagation():
        return run()


def _convert(
    original: Function, owner: Any, /, *args: Any, _makes_weights: bool = False, **options: Any
) -> Any:
    if not placeholders.are_in(owner):
        return original(owner, *args, **options)
    try:
        with Propagation(makes_weights=_makes_weights):
            return original(owner, *args, **options)
    finally:
        on_demand.update()


def _after_update(original: Function, /, *args: Any, **options: Any) -> Any:
    on_demand.update()
    return original(*args, **options)


@functools.cache
def _tell(text: str) -> None:
    print(f"inspector: {text}", file=sys.stderr)

"""Saving an emulated GPU's tensors as holes in a file, which cost nothing and read as zeros.

Values that a script may depend on are kept: all on the CPU, all that no weight has touched, and
the GPU's small integer tensors.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import io
import json
import os
import pickle
import shutil
import sys
import types
import warnings
from typing import Any

from inspector.patching import Function, replace, replace_on_import
from inspector.sandbox.hooks import make_way

_SMALL_BYTES, _BLOCK_BYTES = 2**16, 2**22


def install() -> None:
    replace(shutil, "copyfile", _copy_file)
    handlers: dict[str, Function] = {
        "torch.serialization:save": _torch_save,
        "torch.serialization:_save": _write_archive,
        "safetensors.torch:save_file": _safetensors_save,
        "torch.distributed.checkpoint.filesystem:FileSystemWriter.write_data": _distributed_write,
        "torch.distributed.checkpoint.filesystem:FileSystemReader.read_data": _distributed_read,
    }
    for package in ("lightning.fabric", "lightning_fabric"):
        handlers[f"{package}.plugins.io.torch_io:TorchCheckpointIO.save_checkpoint"] = _lightning
    replace_on_import(handlers)


def _values(storage: Any, is_float: bool) -> Any:
    """The storage on the CPU, or None for a hole."""
    from inspector.emulation import caveats
    from inspector.emulation.pretrained.placeholders import pages_at
    from inspector.emulation.values.reading import is_true

    if storage.device.type != "cpu":
        is_counter = not is_float and storage.nbytes() <= _SMALL_BYTES
        with caveats.ignored():
            return storage.cpu() if storage.is_cuda and (is_counter or is_true(storage)) else None
    if pages := pages_at(storage):
        pages.fill()
    data = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    return storage if sys.modules["numpy"].frombuffer(data, "u1").any() else None


def _torch_save(
    original: Function, obj: Any, f: Any, pickle_module: Any = pickle, *args: Any, **options: Any
) -> None:
    can_seek = getattr(f, "seekable", bool)() and "a" not in str(getattr(f, "mode", ""))
    if isinstance(f, io.BytesIO) or (hasattr(f, "write") and not can_seek):
        return original(obj, f, pickle_module, *args, **options)
    storages: dict[str, Any] = {}

    class Pickler(pickle_module.Pickler):
        """Torch's subclass gives each storage the key under which it goes in the archive."""

        def __init_subclass__(cls) -> None:
            def persistent_id(self: Any, value: Any, identify: Any = cls.persistent_id) -> Any:
                if identity := identify(self, value):
                    storages[f"data/{identity[2]}"] = value
                return identity

            cls.persistent_id = persistent_id

    options.pop("_use_new_zipfile_serialization", None)  # the older format cannot have holes
    noting = types.SimpleNamespace(__name__="", Pickler=Pickler, storages=storages)
    try:
        return original(obj, f, noting, *args, **options)
    finally:
        storages.clear()  # the class is in a cycle, and would keep the tensors alive


def _write_archive(original: Function, obj: Any, archive: Any, pickling: Any, *args: Any) -> None:
    """Told to skip the data, torch asks for a hole for each storage. We fill in those to keep."""

    def write_storage(name: str, nbytes: int) -> None:
        with warnings.catch_warnings(action="ignore"):  # that typed storages are deprecated
            dtype = getattr(storage := pickling.storages[name], "dtype", None)
            values = _values(storage.untyped(), bool(dtype and dtype.is_floating_point))
        if values is None and nbytes > _SMALL_BYTES:
            archive.write_record_metadata(name, nbytes)
        else:
            archive.write_record(name, bytes(nbytes) if values is None else values, nbytes)

    writer = types.SimpleNamespace(write_record=archive.write_record)
    writer.write_record_metadata = write_storage
    try:
        if hasattr(pickling, "storages"):
            with sys.modules["torch"].serialization.skip_data():
                return original(obj, writer, pickling, *args)
    except RuntimeError as error:
        if "skip_data" not in str(error):  # which refuses quantized and nested tensors
            raise
    return original(obj, archive, pickling, *args)


def _safetensors_save(_: Function, tensors: Any, filename: Any, metadata: Any = None) -> None:
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    values, size = {}, 0
    # Wider types go first, as in the library's own files, so that every tensor is aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        is_kept = _values(tensor.untyped_storage(), tensor.is_floating_point()) is not None
        sample = tensor if is_kept else tensor.new_empty(0, device="cpu")
        alone = sys.modules["safetensors.torch"].save({"tensor": sample})
        start, offsets = 8 + int.from_bytes(alone[:8], "little"), [size, size + tensor.nbytes]
        header[name] = json.loads(alone[8:start])["tensor"]
        header[name].update(shape=list(tensor.shape), data_offsets=offsets)
        values[size], size = memoryview(alone)[start:], size + tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    make_way(filename)
    with open(filename, "wb") as file:
        start = file.write(len(text).to_bytes(8, "little") + text)
        for offset, data in values.items():
            file.seek(start + offset)
            file.write(data)
        file.truncate(start + size)


def _distributed_write(original: Function, writer: Any, plan: Any, planner: Any) -> Any:
    """torch.distributed.checkpoint copies each tensor to the host, so weights are left out."""

    def is_weights(data: Any) -> bool:
        return data and data.properties.dtype.is_floating_point and data.size.numel() > _SMALL_BYTES

    items = [item for item in plan.items if not is_weights(item.tensor_data)]
    return original(writer, dataclasses.replace(plan, items=items), planner)


def _distributed_read(original: Function, reader: Any, plan: Any, planner: Any) -> Any:
    items = [item for item in plan.items if item.storage_index in reader.storage_data]
    return original(reader, dataclasses.replace(plan, items=items), planner)


def _lightning(original: Function, plugin: Any, checkpoint: Any, path: Any, **options: Any) -> None:
    """Save straight to the file, where Lightning would first put the whole checkpoint in RAM."""
    if options.get("storage_options") is not None or "://" in str(path):
        return original(plugin, checkpoint, path, **options)
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    return sys.modules["torch"].save(checkpoint, path)


def _copy_file(original: Function, src: Any, dst: Any, **options: Any) -> Any:
    """Copy a file and keep its holes, which `shutil.copy` would fill."""
    status = os.stat(src, **options)
    is_same = os.path.exists(dst) and os.path.samefile(src, dst)
    if is_same or status.st_size - status.st_blocks * 512 < _BLOCK_BYTES:
        return original(src, dst, **options)
    with open(src, "rb", buffering=0) as source, open(dst, "wb") as copy:
        copy.truncate(status.st_size)
        with contextlib.suppress(OSError):  # the rest is a hole
            while copy.seek(source.seek(copy.tell(), os.SEEK_DATA)) < status.st_size:
                copy.write(source.read(2**16))
    return dst

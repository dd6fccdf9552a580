"""A layout's `DeviceMesh`, and the parts of it that each kind of parallelism uses."""

from __future__ import annotations

import warnings
from collections.abc import Collection

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from inspector.jobs.layout import Layout
from inspector.torch_compat.distributed import flattened_mesh


class Mesh:
    def __init__(self, layout: Layout, device: torch.device, named: Collection[str]) -> None:
        """Each dimension takes process groups, so one of size 1 is made only if it is `named`."""
        self.layout = layout
        sizes = {key: size for key, size in layout._asdict().items() if size > 1 or key in named}
        self._root = init_device_mesh(device.type, (*sizes.values(),), mesh_dim_names=(*sizes,))

    def of(self, *dimensions: tuple[str, ...] | str) -> DeviceMesh:
        """A mesh of these dimensions. Several keys in a tuple make one."""
        names = tuple(map(self._name_of, dimensions))
        with warnings.catch_warnings(action="ignore"):  # about slicing by a flattened dimension
            return self._root if names == self._root.mesh_dim_names else self._root[names]

    def _name_of(self, dimension: tuple[str, ...] | str) -> str:
        if isinstance(dimension, str):
            return dimension
        keys = [key for key in dimension if getattr(self.layout, key) > 1] or [dimension[0]]
        if len(keys) > 1:
            flattened_mesh(self._root[tuple(keys)], "_".join(keys))
        return "_".join(keys)

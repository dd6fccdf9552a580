"""One image or video, in each of the layouts that a model's signature allows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from inspector.runtime.workloads.zoo.common import IMAGE_SIDE
from inspector.runtime.workloads.zoo.hf.spec import Inputs, ModelSpec

Size = tuple[int, int]

_PIXELS = (
    "pixel_values_images pixel_values image_pixel_values flattened_patches image_patches "
    "pixel_values_videos"
).split()
_MERGES = "spatial_merge_size merge_size merge_kernel_size pooling_kernel_size downsample_factor"
_FRAMES = 8


def pixel_input(spec: ModelSpec) -> str | None:
    return None if spec.lacks("vision_config") else spec.takes(*_PIXELS)


def _pair(size: Any) -> Size:
    if isinstance(size, dict):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else (size[-2:][0], size[-1])


def image_size(spec: ModelSpec, asked: Any) -> Size:
    own = getattr(spec.config, "image_size", None)
    return _pair(asked or own or spec.field("image", "image_size", "img_size") or IMAGE_SIDE)


def image_layouts(spec: ModelSpec, asked: Any) -> Iterator[Inputs]:
    name, size = pixel_input(spec) or "", image_size(spec, asked)
    channels = spec.field("image", "num_channels", "in_channels", "in_chans", default=3)
    yield from _patches(spec, name, channels, size)
    frames = spec.field("image", "num_frames", "frames_per_clip")
    if name.endswith("videos") or (frames and not spec.takes("pixel_values_videos")):
        yield {name: torch.randn(1, frames or _FRAMES, channels, *size)}
    yield from _tiles(spec, name, channels, size)
    extras = {}
    if spec.takes("high_res_pixel_values"):
        side = spec.config.high_res_vision_config.image_size
        extras["high_res_pixel_values"] = torch.randn(1, channels, side, side)
    for leading in ((1,), (1, 1)):  # the second counts the images, or the frames, of an example
        example = {name: torch.randn(*leading, channels, *size), **extras}
        if spec.takes("image_sizes"):
            yield example | {"image_sizes": torch.tensor([size])}
        yield example
    if spec.takes("pixel_attention_mask"):  # which of an example's tiles are there
        yield example | {"pixel_attention_mask": torch.ones(1, 1, dtype=torch.bool)}


def _patches(spec: ModelSpec, name: str, channels: int, size: Size) -> Iterator[Inputs]:
    """Layouts for models whose processor cuts an image into patches, and says how they lay."""
    patch = _pair(spec.field("image", "patch_size", "spatial_patch_size", default=16))[0]
    merge = _pair(spec.field("image", *_MERGES.split(), default=2))[0]
    rows, columns = (merge * math.ceil(side / patch / merge) for side in size)
    count, width = rows * columns, channels * patch * patch
    places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
    if spec.takes("image_grid_thw"):
        frames = spec.field("image", "temporal_patch_size", "patch_temporal", default=1)
        grid = spec.taken(
            image_grid_thw=torch.tensor([[1, rows, columns]]),
            image_merge_sizes=torch.tensor([merge]),
        )
        for shape in ((frames * width,), (width,), (channels, patch, patch)):
            yield {name: torch.randn(count, *shape), **grid}
    elif spec.takes("spatial_shapes"):
        yield {
            name: torch.randn(1, count, width),
            "spatial_shapes": torch.tensor([[rows, columns]]),
            "pixel_attention_mask": torch.ones(1, count, dtype=torch.int32),
        }
    elif spec.takes("image_position_ids"):
        yield {name: torch.randn(1, count, width), "image_position_ids": places.flip(1)[None]}
    elif name == "flattened_patches":  # each begins with its row and column, counted from 1
        width = spec.field("image", "patch_embed_hidden_size", default=width)
        yield {name: torch.cat([places + 1.0, torch.randn(count, width)], 1)[None]}
    elif spec.takes("image_patches"):
        yield {name: torch.randn(1, count, width)}


def _tiles(spec: ModelSpec, name: str, channels: int, size: Size) -> Iterator[Inputs]:
    """Layouts for models whose processor cuts an image into tiles of their tower's size."""
    if grids := spec.field("image", "image_grid_pinpoints"):
        # The smallest grid, and a thumbnail of the whole.
        height, width = min(grids, key=math.prod)
        tiles = math.ceil(height / size[0]) * math.ceil(width / size[1]) + 1
        yield {
            name: torch.randn(1, tiles, channels, *size),
            "image_sizes": torch.tensor([[height, width]]),
        }
    elif spec.takes("aspect_ratio_ids"):
        tiles = spec.field("image", "max_num_tiles")
        yield {
            name: torch.randn(1, 1, tiles, channels, *size),
            "aspect_ratio_ids": torch.ones(1, 1, dtype=torch.long),
            "aspect_ratio_mask": torch.ones(1, 1, tiles, dtype=torch.long),
        }

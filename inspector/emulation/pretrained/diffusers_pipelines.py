"""A diffusers pipeline fetches its models' folders, and leaves their weights to their loaders."""

from __future__ import annotations

import fnmatch
import importlib
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from inspector.emulation.pretrained import diffusers_loader
from inspector.patching import Function, replace


def install(pipeline_utils: ModuleType) -> None:
    if diffusers_loader.is_known(importlib.import_module("diffusers.models.modeling_utils")):
        replace(pipeline_utils, "DiffusionPipeline.download", _download_pipeline)
        replace(pipeline_utils, "_identify_model_variants", _identify_variants)


def _weights() -> list[str]:
    """Patterns for the files that the loaders do without. That of transformers 4 needs its own."""
    stems = ["*diffusion_pytorch_model"]
    if getattr(sys.modules.get("transformers"), "__version__", "").startswith("5."):
        stems += ["*/model", "*/pytorch_model"]
    return [f"{stem}*.{suffix}" for stem in stems for suffix in ("safetensors", "bin")]


def _download_pipeline(original: Function, /, *args: Any, **options: Any) -> Any:
    """Get everything but the weights. Those that are in the cache stay there, and are used."""
    pipeline_utils: Any = sys.modules["diffusers.pipelines.pipeline_utils"]
    download = pipeline_utils.snapshot_download

    def without_weights(*args: Any, **options: Any) -> Any:
        ignored = [*(options.get("ignore_patterns") or ()), *_weights()]
        return download(*args, **options | {"ignore_patterns": ignored})

    try:
        pipeline_utils.snapshot_download = without_weights
        return original(*args, **options)
    finally:
        pipeline_utils.snapshot_download = download


def _identify_variants(
    original: Function, folder: str, variant: str | None, config: dict[str, Any]
) -> dict[str, str]:
    """A model with no weights here has any variant that is asked for."""
    variants = original(folder=folder, variant=variant, config=config)
    for name in config if variant is not None else ():
        if Path(folder, name, "config.json").is_file():
            files = [f"{name}/{each}" for each in os.listdir(Path(folder, name))]
            if not any(fnmatch.filter(files, pattern) for pattern in _weights()):
                variants[name] = variant
    return variants

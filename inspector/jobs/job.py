"""What to run, at which sizes, how, and on which GPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}
_DTYPE_ALIASES |= {"float": "float32", "half": "float16", "double": "float64"}


def dtype_name(typed: str) -> str:
    """Torch's name for a dtype as a user may type it."""
    name = typed.lower().removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


@dataclasses.dataclass(frozen=True)
class Job:
    target: str
    keywords: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # batch, seq and --set
    dtype: str | None = None
    autocast: str | None = None
    compile: bool = False
    optimizer: str = "adamw"
    optimizer_keywords: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    accumulate: int = 1
    ranks: int | None = None
    shard: str | None = None
    shard_keywords: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    generate: int | None = None
    gpu: str | None = None
    # The remedies that no field above stands for, by name, each with its parameter or True.
    remedies: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def changed(self, **fields: Any) -> Job:
        return dataclasses.replace(self, **fields)

    def with_keywords(self, **keywords: Any) -> Job:
        return self.changed(keywords={**self.keywords, **keywords})

    def with_remedies(self, **remedies: Any) -> Job:
        """Add these remedies. A parameter of 0, False or None takes its remedy out."""
        merged = sorted({**self.remedies, **remedies}.items())
        return self.changed(remedies={name: value for name, value in merged if value})

    @property
    def key(self) -> str:
        return repr(self.changed(keywords=dict(sorted(self.keywords.items()))))

"""What to run, at which sizes, how, and on which GPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}
_DTYPE_ALIASES |= {"float": "float32", "half": "float16", "double": "float64"}
DEFAULT_IMBALANCE = 1.5


def dtype_name(typed: str) -> str:
    """Torch's name for a dtype as a user may type it."""
    name = typed.lower().removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


@dataclasses.dataclass(frozen=True)
class Job:
    """A job as plain data, which can be varied, compared and sent to another process."""

    # What runs: a target with its sizes and settings, or a user's own command.
    target: str = ""
    keywords: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # batch, seq and --set
    dtype: str | None = None
    autocast: str | None = None
    compile: bool = False
    meta: bool = False
    command: tuple[str, ...] = ()
    files: Mapping[str, str] = dataclasses.field(default_factory=dict)  # its trial's text, by path
    # A target's step.
    optimizer: str = "adamw"
    optimizer_keywords: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    accumulate: int = 1
    generate: int | None = None
    # The layout. Without a launcher, `rank` of the `ranks` is played.
    ranks: int | None = None
    rank: int | None = None
    shard: str | None = None  # as `layout.py` reads it
    schedule: str | None = None  # of a pipeline
    shard_keywords: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    imbalance: float = DEFAULT_IMBALANCE  # times its even share of tokens, for the busiest rank
    # Where it runs. `gpu` is one to emulate, and `writable` is what its sandbox lets through.
    device: str | None = None
    gpu: str | None = None
    gpu_memory: int | str | None = None
    gpu_count: int | None = None
    writable: tuple[str, ...] = ()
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
    def makes_up_values(self) -> bool:
        """Whether its tensors have made-up values, which must not reach the user's files."""
        return self.gpu is not None or self.ranks is not None

    @property
    def key(self) -> str:
        return repr(self.changed(keywords=dict(sorted(self.keywords.items()))))

"""What to run, at which sizes, how, and on which GPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any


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

    # Only remedies set the rest.
    expandable: bool = False
    checkpointed: int = 0  # so many of the first blocks
    offload: bool = False
    chunk_loss: bool = False
    chunk_tokens: bool = False

    def changed(self, **fields: Any) -> Job:
        return dataclasses.replace(self, **fields)

    def with_keywords(self, **keywords: Any) -> Job:
        return self.changed(keywords={**self.keywords, **keywords})

    @property
    def key(self) -> str:
        return repr(self.changed(keywords=dict(sorted(self.keywords.items()))))

"""What a model's class and configuration tell about its inputs."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from inspector.runtime.workloads.zoo.hf.configuration import parts

Inputs = dict[str, Any]

_SECTIONS = {
    "text": r"text|language|llm|^decoder(_config)?$|^encoder$",
    "image": r"vision|visual|image|backbone|^encoder$",
    "audio": r"audio|speech|sound|acoustic|^encoder(_config)?$",
}


@dataclass(frozen=True)
class ModelSpec:
    cls: Any
    config: Any

    @property
    def name(self) -> str:
        return str(self.cls.__name__)

    @functools.cached_property
    def parameters(self) -> list[str]:
        """The parameters that forward names."""
        _, *others = inspect.signature(self.cls.forward).parameters.values()
        return [p.name for p in others if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]

    def takes(self, *names: str) -> str | None:
        """The first of these that forward takes."""
        return next((name for name in names if name in self.parameters), None)

    def taken(self, **inputs: Any) -> Inputs:
        return {name: value for name, value in inputs.items() if name in self.parameters}

    def is_for(self, pattern: str) -> bool:
        return re.search(pattern, self.name) is not None

    def values(self, medium: str, *names: str) -> Iterator[Any]:
        """Fields of the parts for "text", "image" or "audio", and then those of the whole."""
        own = [
            part
            for path, part in parts(self.config)
            if any(re.search(_SECTIONS[medium], name) for name in path)
            and (medium != "text" or re.search(_SECTIONS[medium], path[-1]))
        ]
        for part in (*own, self.config):
            for name in names:
                if (value := getattr(part, name, None)) is not None:
                    yield value

    def field(self, medium: str, *names: str, default: Any = None) -> Any:
        return next(self.values(medium, *names), default)

    def lacks(self, part: str) -> bool:
        """Whether the configuration sets a part to None. Some classes then build no such tower."""
        return getattr(self.config, part, self) is None

    def build(self, config: Any) -> Any:
        model = self.cls(config)
        if getattr(model, "loss_type", "") is None:
            model.loss_type = "ForCausalLM"  # its default, without the warning that announces it
        # A tokenizer usually supplies these: to find the end of a row, and to shift the labels.
        needed = ["pad_token_id"] if self.is_for("SequenceClassification") else []
        if self.takes("decoder_input_ids"):
            needed = ["pad_token_id", "decoder_start_token_id"]
        for part in (model.config, model.config.get_text_config()):
            for name in needed:
                if getattr(part, name, None) is None:
                    setattr(part, name, 0)
        return model

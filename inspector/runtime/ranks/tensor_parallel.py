"""Choosing the layers that tensor parallelism splits: by the model's plan, or by their sizes."""

from __future__ import annotations

import collections
import fnmatch
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from inspector.results.errors import InspectorError, listed
from inspector.results.notices import Notice, notice
from inspector.runtime.ranks.sequence_parallel import split_tokens, split_vocabulary
from inspector.torch_compat import distributed

_HEADS = (
    "num_attention_heads num_key_value_heads num_heads num_kv_heads n_heads n_head n_kv_heads heads"
).split()
# As transformers names them. The last needs no splitting.
_COLUMNS, _ROWS, _GATHERED = "colwise", "rowwise", "colwise_gather_output"
_SPLITS_INPUT, _REPLICATED = "rowwise_split_input", "replicated_with_grad_allreduce"


def split_layers(
    model: nn.Module,
    mesh: DeviceMesh,
    blocks: Sequence[nn.Module],
    ends: tuple[bool, bool],
    sequence_parallel: bool = False,
    loss_parallel: bool = False,
) -> list[Notice]:
    """`ends` is as for `split_tokens`."""
    from torch.distributed.tensor import Replicate, Shard, parallel

    styles: dict[str, Any] = {
        _COLUMNS: parallel.ColwiseParallel,
        _ROWS: lambda: parallel.RowwiseParallel(
            output_layouts=Shard(1) if sequence_parallel else None
        ),
        _GATHERED: lambda: parallel.ColwiseParallel(output_layouts=Replicate()),
        _SPLITS_INPUT: lambda: parallel.RowwiseParallel(input_layouts=Replicate()),
    }
    if reason := undivided_heads(model, mesh.size()):
        raise InspectorError(reason)
    split = split_vocabulary(model, mesh) if loss_parallel else []
    layers = {name: each for name, each in _linear_layers(model).items() if each not in split}
    own = _own_plan(model, layers)
    plan = own or _inferred_plan(model, layers, mesh.size())
    if unknown := set(plan.values()) - styles.keys():
        raise InspectorError(
            f"The model's plan for tensor parallelism uses {listed(sorted(unknown), 'and')}, which "
            "--shard tp cannot apply. Use --shard fsdp, or `inspector watch` on a script."
        )
    if not plan:
        raise InspectorError(
            f"--shard tp found no nn.Linear that {mesh.size()} ranks can split. Use another number "
            "of ranks, --shard fsdp, or `inspector watch` on a script that has its own plan."
        )
    takers = _takers_of_all_tokens(blocks, layers, plan) if sequence_parallel else []
    if takers:
        split_tokens(blocks, takers, mesh, ends)
    for name, style in plan.items():
        layer = layers[name]
        width = layer.out_features if style == _COLUMNS else layer.in_features
        if style != _GATHERED and width % mesh.size():
            raise InspectorError(
                f"{mesh.size()} ranks do not divide the {width} features of {name}. Give --ranks "
                "a divisor, or use --shard fsdp."
            )
        parallel.parallelize_module(layer, mesh, styles[style]())
    counts = collections.Counter(plan.values())
    return [] if own else [notice("inferred_plan", pairs=counts[_ROWS], gathered=counts[_GATHERED])]


def _takers_of_all_tokens(
    blocks: Sequence[nn.Module], layers: dict[str, nn.Linear], plan: dict[str, str]
) -> list[nn.Module]:
    """The children of the blocks that have layers. Each must split columns, and then rows."""
    styles = {layer: plan.get(name) for name, layer in layers.items()}
    children = [child for block in blocks for child in block.children()]
    found = {each: {styles[m] for m in each.modules() if m in styles} for each in children}
    takers = [child for child, own in found.items() if own]
    if not takers or any(found[each] != {_COLUMNS, _ROWS} for each in takers):
        raise InspectorError(
            "sequence_parallel needs a model whose own plan splits each attention and each MLP by "
            "columns and then by rows, as Llama's does. Leave it out of --shard-set."
        )
    return takers


def undivided_heads(model: nn.Module, ranks: int) -> str | None:
    """Why attention cannot be split among so many ranks."""
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    for holder in (config, *model.modules()):
        counts = {name: count for name in _HEADS if (count := _count(holder, name))}
        if undivided := [name for name, count in counts.items() if count % ranks]:
            name = undivided[0]
            fitting = (
                n for n in range(1, counts[name] + 1) if not any(c % n for c in counts.values())
            )
            return (
                f"{ranks} ranks do not divide the model's {counts[name]} heads ({name}), and "
                "tensor parallelism gives each rank whole heads. Split it among "
                f"{listed(map(str, fitting), 'or')} ranks, or use FSDP."
            )
        if counts:
            return None
    return None


def tensor_parallel_ranks(model: nn.Module) -> int:
    """How many ranks a model is split among. Only tensor parallelism splits a weight's columns."""
    for weight in model.parameters():
        if distributed.is_dtensor(weight):
            split: Any = weight
            for size, placement in zip(split.device_mesh.shape, split.placements, strict=True):
                if placement.is_shard(1):
                    return int(size)
    return 1


def _count(holder: object, name: str) -> int:
    count = getattr(holder, name, None)
    return count if type(count) is int else 0


def _linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """The layers that may be split: not tied ones, nor attention's own, which is never called."""
    uses = collections.Counter(id(w) for _, w in model.named_parameters(remove_duplicate=False))
    return {
        name: module
        for name, module in model.named_modules()
        if type(module) is nn.Linear and uses[id(module.weight)] == 1
    }


def _own_plan(model: nn.Module, layers: dict[str, nn.Linear]) -> dict[str, str]:
    patterns = getattr(model, "tp_plan", None)
    if not isinstance(patterns, dict):
        return {}
    plan: dict[str, str] = {}
    for pattern, style in patterns.items():
        if isinstance(style, str) and style != _REPLICATED and not style.startswith("embedding"):
            names = fnmatch.filter(layers, pattern)
            is_other = not names and style not in (_COLUMNS, _ROWS, _GATHERED, _SPLITS_INPUT)
            plan |= dict.fromkeys([pattern] if is_other else names, style)
    return plan


def _inferred_plan(model: nn.Module, layers: dict[str, nn.Linear], ranks: int) -> dict[str, str]:
    """Split each layer and gather its output, except in an MLP, whose middle can stay split."""
    plan = {name: _GATHERED for name, layer in layers.items() if layer.out_features % ranks == 0}
    for *ups, down in _mlps(model, layers):
        if layers[down].in_features % ranks == 0:
            plan |= dict.fromkeys(ups, _COLUMNS) | {down: _ROWS}
    return plan


def _mlps(model: nn.Module, layers: dict[str, nn.Linear]) -> Iterator[list[str]]:
    """Sibling layers that widen, and one that narrows again, with no other weight of that width."""
    for parent, names in itertools.groupby(layers, lambda name: name.rpartition(".")[0]):
        siblings, holder = list(names), model.get_submodule(parent)
        linear = {id(w) for name in siblings for w in layers[name].parameters()}
        others = {size for w in holder.parameters() if id(w) not in linear for size in w.shape}
        for down in siblings:
            narrow, wide = layers[down].out_features, layers[down].in_features
            ups = [n for n in siblings if layers[n].weight.shape == (wide, narrow)]
            sharing = [n for n in siblings if wide in layers[n].weight.shape]
            if wide > narrow and wide not in others and 1 <= len(ups) == len(sharing) - 1 <= 2:
                yield [*ups, down]

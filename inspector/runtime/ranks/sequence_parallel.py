"""What tensor parallelism can split besides the layers: the tokens between them, and the logits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from inspector.results.errors import InspectorError

_TOKENS = 1  # the dimension


def split_tokens(
    blocks: Sequence[nn.Module],
    takers: Sequence[nn.Module],
    mesh: DeviceMesh,
    ends: tuple[bool, bool],
) -> None:
    """Between attention and the MLP, let each rank keep only its share of the tokens.

    Args:
        takers: The modules in the blocks that need all tokens. Their last layers give out shares.
        ends: Whether the blocks begin with the model's first, and end with its last.
    """
    from torch.distributed.tensor import DTensor, Replicate, Shard

    def gathered(share: Tensor) -> Any:
        whole = DTensor.from_local(share, mesh, [Shard(_TOKENS)], run_check=False)
        return whole.redistribute(placements=[Replicate()])

    def scattered(whole: Tensor) -> Tensor:
        check_tokens(whole.shape, mesh.size())
        share = DTensor.from_local(whole, mesh, [Replicate()], run_check=False)
        return share.redistribute(placements=[Shard(_TOKENS)]).to_local()

    def gather_output(_: nn.Module, __: Any, output: Any) -> Any:
        if isinstance(output, Tensor):
            return gathered(output).to_local()
        return type(output)([gathered(output[0]).to_local(), *output[1:]])

    for module in takers:
        module.register_forward_pre_hook(functools.partial(_on_first, gathered), with_kwargs=True)
    if ends[0]:
        hook = functools.partial(_on_first, scattered)
        blocks[0].register_forward_pre_hook(hook, with_kwargs=True)
    if ends[1]:
        blocks[-1].register_forward_hook(gather_output)


def check_tokens(shape: Sequence[int], ranks: int) -> None:
    if len(shape) < 3 or shape[_TOKENS] % ranks:
        raise InspectorError(
            f"Sequence parallelism cannot split the tokens of {tuple(shape)} among {ranks} ranks. "
            f"Give each rank a --seq that is a multiple of {ranks}, or leave sequence_parallel out."
        )


def _on_first(change: Callable[[Tensor], Any], _: nn.Module, args: Any, kwargs: Any) -> Any:
    if args:
        return (change(args[0]), *args[1:]), kwargs
    name = next(name for name, value in kwargs.items() if isinstance(value, Tensor))
    name = "hidden_states" if "hidden_states" in kwargs else name
    return args, kwargs | {name: change(kwargs[name])}


def split_vocabulary(model: Any, mesh: DeviceMesh) -> list[nn.Module]:
    """Split the embedding and the output layer, whose logits stay split. It returns the latter.

    The loss and its backward then have to run inside `loss_parallel()`.
    """
    from torch.distributed.tensor import Replicate, parallel

    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        raise InspectorError(
            "loss_parallel is for a language model of transformers. Leave it out of --shard-set."
        )
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = table.weight is head.weight
    if isinstance(table, nn.Embedding):
        style = parallel.RowwiseParallel(input_layouts=Replicate())
        parallel.parallelize_module(table, mesh, style)
    if not isinstance(head, nn.Linear):  # it is another stage's
        return []
    parallel.parallelize_module(head, mesh, parallel.ColwiseParallel(use_local_output=False))
    if is_tied:
        head.weight = table.weight
    return [head]

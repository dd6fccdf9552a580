"""What `DataParallel` is built on: NCCL within one process, and a thread for each replica."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, _utils

_Function = Callable[..., Any]


def replace_nccl(
    broadcast: _Function, broadcast_out: _Function, coalesced: _Function, reduce: _Function
) -> None:
    vars(torch._C).update(
        _broadcast=broadcast,
        _broadcast_out=broadcast_out,
        _broadcast_coalesced=coalesced,
        _nccl_reduce=reduce,
    )


def replace_replica_threads(threading: object) -> None:
    vars(sys.modules["torch.nn.parallel.parallel_apply"]).update(threading=threading)


def buckets_of(tensors: Sequence[Tensor], nbytes: int) -> Iterator[list[Tensor]]:
    """Groups of one dtype, as torch's C++ forms them: a tensor that fills one is still put in it.

    A sparse tensor is alone in its group.
    """
    open_buckets: dict[torch.dtype, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        if tensor.is_sparse:
            yield [tensor]
            continue
        bucket, size = open_buckets.pop(tensor.dtype, ([], 0))
        bucket.append(tensor)
        if size + tensor.nbytes >= nbytes:
            yield bucket
        else:
            open_buckets[tensor.dtype] = bucket, size + tensor.nbytes
    yield from (bucket for bucket, _ in open_buckets.values())


def flattened(bucket: list[Tensor]) -> Tensor:
    return bucket[0] if bucket[0].is_sparse else _utils._flatten_dense_tensors(bucket)


def split_like(flat: Tensor, bucket: list[Tensor]) -> list[Tensor]:
    """Each part has a version of its own, so that one may be changed while another is saved."""
    if flat.is_sparse:
        return [flat]
    return [each.data for each in _utils._unflatten_dense_tensors(flat, bucket)]

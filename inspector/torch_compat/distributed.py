"""The private APIs of `torch.distributed`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from inspector.torch_compat.calls import never_compiled
from inspector.torch_compat.tensors import overrides_off, tensors_in

_C: Any = torch._C

# Collectives

# By operator: its kind, and the positions of what it writes and what it reads. All pass through
# these, also from C++ and from compiled code.
_OPERATORS = {
    "allreduce_": ("all_reduce", 0, 0),
    "allreduce_coalesced_": ("all_reduce", 0, 0),
    "reduce_": ("all_reduce", 0, 0),
    "allgather_": ("all_gather", 0, 1),
    "_allgather_base_": ("all_gather", 0, 1),
    "allgather_coalesced_": ("all_gather", 0, 1),
    "allgather_into_tensor_coalesced_": ("all_gather", 0, 1),
    "gather_": ("gather", 0, 1),
    "gather_into_tensor_": ("gather", 0, 1),
    "reduce_scatter_": ("reduce_scatter", 0, 1),
    "_reduce_scatter_base_": ("reduce_scatter", 0, 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 0, 1),
    "scatter_": ("scatter", 0, 1),
    "alltoall_": ("all_to_all", 0, 1),
    "alltoall_base_": ("all_to_all", 0, 1),
    "broadcast_": ("broadcast", 0, 0),
    "send": ("send", None, 0),
    "recv_": ("receive", 0, None),
    "recv_any_source_": ("receive", 0, None),
    "barrier": ("barrier", None, None),
    "monitored_barrier_": ("barrier", None, None),
}
_PEERS = ("root_rank", "src", "dst")
# The keys of the kernels that call a backend, and one that every call passes before them.
BACKEND_KEYS = ("CPU", "CUDA", "SparseCPU", "SparseCUDA")
EARLIER_KEYS = ("BackendSelect",)


class Collective:
    """One call. An item of `outputs` or `inputs` is a tensor, or a list with one for each rank."""

    def __init__(self, op: Any, keys: Any, args: tuple[Any, ...]) -> None:
        self._op, self._keys, self._args = op, keys, args
        self.kind, *positions = _OPERATORS[op.overloadpacket.__name__]
        self.outputs, self.inputs = ([] if at is None else _listed(args[at]) for at in positions)
        if op.overloadpacket.__name__ == "allgather_coalesced_":  # its outer list is by rank
            self.outputs = [list(each) for each in zip(*self.outputs, strict=True)]

    @functools.cached_property
    def _named(self) -> dict[str, Any]:
        names = [each.name for each in self._op._schema.arguments]
        return dict(zip(names, self._args, strict=False))

    @functools.cached_property
    def group(self) -> dist.ProcessGroup:
        return dist.ProcessGroup.unbox(self._named["process_group"])

    @property
    def peer(self) -> int | None:
        """The rank in the group that it sends to or receives from, if it is one."""
        return next((self._named[name] for name in _PEERS if name in self._named), None)

    @property
    def tag(self) -> int:
        return self._named.get("tag", 0)

    @property
    def is_async(self) -> bool:
        """Whether NCCL runs it on a stream of its own. An argument with its default is left out."""
        return self._named.get("async_op", True)

    @property
    def reduction(self) -> str:
        """As `ReduceOp` names it, such as "SUM"."""
        return dist.ReduceOp.RedOpType(self._named["reduce_op"].op()).name

    @property
    def is_sum(self) -> bool:
        return self.reduction == "SUM"

    @property
    def device(self) -> torch.device:
        return tensors_in([self._args[0], self.inputs])[0].device

    @property
    def is_on_gloo(self) -> bool:
        """Whether it is on the CPU and goes through a real Gloo backend."""
        if self.device.type != "cpu":
            return False
        with contextlib.suppress(RuntimeError):  # the group has no backend for it
            return self.group._get_backend(self.device).name() == "gloo"
        return False

    @property
    def has_splits(self) -> bool:
        """Whether an all-to-all says how much each rank gets. Otherwise all get the same."""
        return bool(self._named.get("input_split_sizes", True))

    def sent_shares(self) -> Sequence[Tensor]:
        """What an all-to-all sends, by rank."""
        return self._shares(self.inputs, "input_split_sizes")

    def received_shares(self) -> Sequence[Tensor]:
        return self._shares(self.outputs, "output_split_sizes")

    def _shares(self, side: list[Tensor], name: str) -> Sequence[Tensor]:
        if (sizes := self._named.get(name)) is None:
            return side
        return side[0].split(sizes) if sizes else side[0].tensor_split(self.group.size())

    def written(self) -> list[Tensor]:
        return tensors_in(self.outputs)

    def read(self) -> list[Tensor]:
        return tensors_in(self.inputs)

    def run(self) -> Any:
        """Pass the call on to its backend, from a handler at one of `EARLIER_KEYS`."""
        below = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
        return self._op.redispatch(self._keys & below, *self._args)

    def finished(self, scratch: list[Tensor], messages: Sequence[Any] = ()) -> Any:
        """What the operator returns, with a work that is done. Like a backend's own, it keeps the
        operands and `scratch`, and its future has the outputs."""
        if not (count := len(self._op._schema.returns)):
            return None
        result = _Result(self.written())
        result.kept = [*self.read(), *scratch]
        result.messages = list(messages)
        future: Any = torch.futures.Future()
        future.set_result(result)
        work = _C._distributed_c10d._create_work_from_future(future).boxed()
        return work if count == 1 else (self._args[0], work)


def work_in(result: Any) -> dist.Work:
    """The work in what a collective's operator has returned."""
    return dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)


def messages_in(work: dist.Work) -> list[Any]:
    """Those that `Collective.finished` was given, if it has made this work."""
    with contextlib.suppress(RuntimeError):  # another work may have no future
        return getattr(work.get_future().value(), "messages", [])
    return []


class _Result(list[Tensor]):
    kept: list[Tensor]
    messages: list[Any]


def _listed(argument: Any) -> list[Any]:
    return [argument] if isinstance(argument, Tensor) else list(argument)


@contextlib.contextmanager
def collectives_handled(
    handler: Callable[[Collective], Any], keys: tuple[str, ...]
) -> Iterator[None]:
    """Send every thread's collectives to the handler, whose result is the operator's."""

    @never_compiled
    def kernel(op: Any, keyset: Any, *args: Any) -> Any:
        with overrides_off():
            return handler(Collective(op, keyset, args))

    library = torch.library.Library("c10d", "IMPL")
    try:
        with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
            for name in _OPERATORS if dist.is_available() else ():
                for key in keys if hasattr(torch.ops.c10d, name) else ():
                    op = getattr(torch.ops.c10d, name).default
                    own = functools.partial(kernel, op)
                    library.impl(op, own, key, with_keyset=True, allow_override=True)
        yield
    finally:
        library._destroy()


# Process groups


def group_maker() -> Callable[..., Any]:
    """The function that makes every group: (size, rank, members, backend, store, name, ...)."""
    return dist.distributed_c10d._new_process_group_helper


def make_fake_group(make: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """One of torch's fake groups, which gives the name of the backend that was asked for."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    group, store = make(
        **arguments | {"backend": "fake", "backend_options": None, "device_id": None}
    )
    world, backend = dist.distributed_c10d._world, arguments["backend"]
    if group in world.pg_map:
        world.pg_map[group] = backend, world.pg_map[group][1]
        world.pg_backend_config[group] = str(dist.BackendConfig(backend))
    return group, store


def real_device_types() -> tuple[type, str, property]:
    """A fake group claims every device. With this property it has those of its real backend, by
    which torch decides where a barrier, a gathered object and a saved shard go."""
    claimed = vars(dist.ProcessGroup)["_device_types"].fget

    def device_types(group: dist.ProcessGroup) -> list[torch.device]:
        devices, config = claimed(group), dist.distributed_c10d._world.pg_backend_config.get(group)
        names = {pair.partition(":")[0] for pair in (config or "").split(",")}
        served = [device for device in devices if device.type in names]
        return served if served and torch.cuda.is_available() else devices

    return dist.ProcessGroup, "_device_types", property(device_types)


def flattened_mesh(mesh: Any, name: str) -> Any:
    """The mesh in one dimension, which its root then has under that name."""
    return mesh._flatten(name)


def object_device(group: Any) -> str:
    """The kind of device through which the group's objects are sent."""
    return dist.distributed_c10d._get_object_coll_device(group)


def work_waits() -> list[tuple[Any, str]]:
    """The methods by which Python waits for a collective."""
    c10d = _C._distributed_c10d
    waits = [(cls, "wait") for cls in (c10d.Work, c10d.FakeWork) if "wait" in vars(cls)]
    return [*waits, (c10d.Work, "is_completed")]


def work_senders() -> list[tuple[Any, str]]:
    """The methods that tell which rank a received message is from."""
    return [
        (dist.Work, name) for name in ("source_rank", "_source_rank") if name in vars(dist.Work)
    ]


# Sharded models


def stop_balancing_ring_attention() -> None:
    """Until `context_parallel` ends. Its balancing refuses attention that is not causal."""
    attention = importlib.import_module("torch.distributed.tensor.experimental._attention")
    attention._cp_options.enable_load_balance = False


# The profiler's ranges in which FSDP and FSDP2 gather weights, and those in which they reduce.
FSDP2_GATHERING = "FSDP::all_gather"
GATHERING_RANGES = (
    FSDP2_GATHERING,
    "FullyShardedDataParallel._pre_forward",
    "FullyShardedDataParallel._pre_backward",
    "FullyShardedDataParallel._post_backward_prefetch",
)
REDUCING_RANGES = ("FSDP::post_backward_reduce", "FullyShardedDataParallel._post_backward_hook")
_FSDP = "torch.distributed.fsdp"
# The attributes under which wrappers keep their module.
WRAPPED_MODULES = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")


def is_instance(item: object, module: str, name: str) -> bool:
    """`isinstance` without the import, which can take seconds. An unimported class has none."""
    return isinstance(item, getattr(sys.modules.get(module), name, ()))


def is_dtensor(tensor: object) -> bool:
    return is_instance(tensor, "torch.distributed.tensor", "DTensor")


def local_part(dtensor: Any) -> Tensor:
    """This rank's part of a DTensor. Unlike `to_local`, it adds nothing to autograd's graph."""
    return dtensor._local_tensor


def is_inside_fsdp(module: Module) -> bool:
    """Whether either FSDP gathers this module's weights for a step, and takes them away again."""
    return "_is_fsdp_managed_module" in vars(module)


def is_fsdp(module: Module) -> bool:
    return is_instance(module, _FSDP, "FSDPModule") or is_instance(
        module, _FSDP, "FullyShardedDataParallel"
    )


class ManagedWeight(NamedTuple):
    """A weight whose module shows either the shard or the gathered one, as FSDP swaps them."""

    module: Module
    name: str
    shard: Tensor
    gathered: Tensor | None
    device: torch.device  # where it is gathered
    unsynced_gradient: Tensor | None = None  # whole, in the dtype in which it will be reduced


def managed_weights(unit: Any) -> Iterator[ManagedWeight]:
    """The weights of a module that FSDP or FSDP2 has wrapped. Several can share a flat shard."""
    if hasattr(unit, "_get_fsdp_state"):
        state = unit._get_fsdp_state()
        groups = vars(state).get("_fsdp_param_groups", [vars(state).get("_fsdp_param_group")])
        for each in (each for group in filter(None, groups) for each in group.fsdp_params):
            home, gathered = each._module_info, getattr(each, "_unsharded_param", None)
            unsynced = getattr(each, "unsharded_accumulated_grad", None)
            yield ManagedWeight(
                home.module, home.param_name, each.sharded_param, gathered, each.device, unsynced
            )
    elif handle := unit._handle:
        for name, module, _ in handle.flat_param._param_infos:
            yield ManagedWeight(module, name, handle.flat_param, None, handle.device)


def flat_storages(weight: Tensor) -> tuple[Tensor | None, list[Tensor | None]]:
    """Of one of FSDP's flat parameters: its shard, and the shard's gradients. Its `.data` and its
    `.grad` are the gathered ones at times."""
    gradients = [getattr(weight, name, None) for name in ("_saved_grad_shard", "_cpu_grad")]
    return getattr(weight, "_local_shard", None), gradients

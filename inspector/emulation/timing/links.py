"""The time of copies to and from a GPU, and of collectives."""

from __future__ import annotations

import math

from inspector.emulation.timing.rates import Rates
from inspector.emulation.timing.work import Memcpy, NcclCall

_MICRO, _GIGA = 1e-6, 1e9
# No table has copies to the host. We take a link to reach this share of its peak, and the host to
# copy pageable memory into CUDA's own pinned buffer at this rate.
_LINK_SHARE, _PAGEABLE_BYTES_PER_SECOND = 0.8, 10 * _GIGA
_COPY_SECONDS = 5 * _MICRO


def pinned_bytes_per_second(link_bytes_per_second: float) -> float:
    return _LINK_SHARE * link_bytes_per_second


def transfer_seconds(work: Memcpy, rates: Rates) -> float:
    rate = pinned_bytes_per_second(rates.gpu.link_bytes_per_second)
    if work.target == "peer":
        rate = rates["node"]["pair_gigabytes_per_second"] * _GIGA
    elif not work.is_pinned:
        rate = min(rate, _PAGEABLE_BYTES_PER_SECOND)
    return _COPY_SECONDS + work.nbytes / rate


def collective_seconds(work: NcclCall, rates: Rates) -> float:
    """As on a ring: all but its own share passes through each rank, and twice in an all-reduce."""
    if work.ranks == 1:
        return rates.memory_seconds(2 * work.nbytes)
    node, network = rates["node"], rates["network"]
    per_node = max(work.ranks // work.nodes, 1)
    # From two GPUs to eight, NVLink's rate rises and that of PCIe falls.
    pair, eight = node["pair_gigabytes_per_second"], node["eight_gigabytes_per_second"]
    rate = pair * (eight / pair) ** min(max(math.log2(per_node) - 1, 0) / 2, 1)
    if not rates.has_nvlink:
        rate = min(rate, pinned_bytes_per_second(rates.gpu.link_bytes_per_second) / _GIGA)
    is_shared_out = work.kind in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
    passes = 2 if work.kind == "all_reduce" else 1
    nbytes = passes * work.nbytes * ((work.ranks - 1) / work.ranks if is_shared_out else 1)
    latency = node["latency_us"] + passes * node["hop_us"] * (per_node - 1)
    seconds = nbytes / (rate * _GIGA)
    if work.nodes > 1:
        # Each GPU has a port. A ring leaves a node through all of the group's at once, but in an
        # all-to-all each GPU sends what is for other nodes through its own.
        through_port = nbytes / per_node
        if work.kind == "all_to_all":
            through_port = work.nbytes * (1 - per_node / work.ranks)
        seconds = max(seconds, through_port / (network["port_gigabytes_per_second"] * _GIGA))
        hops = math.log2(work.nodes) if work.kind == "all_reduce" else work.nodes - 1  # by a tree
        latency += passes * hops * network["hop_us"]
    return seconds + latency * _MICRO

"""A tensor whose storage was freed is an error by every route, until it has a storage again."""

import io
import pickle

import pytest
import torch

from inspector import InspectorError

pytestmark = [pytest.mark.cuda, pytest.mark.emulated]

ROUTES = {
    "cpu": lambda t: t.cpu(),
    "converted": lambda t: t.to("cpu", torch.float64, non_blocking=True),
    "tolist": lambda t: t.tolist(),
    "sum": lambda t: t.sum().item(),
    "equal": lambda t: torch.equal(t, t),
    "nonzero": lambda t: t.nonzero(),
    "index": lambda t: t[torch.tensor([1], device="cuda")],
    "cat": lambda t: torch.cat([t, t]),
    "foreach": lambda t: torch._foreach_mul_([t], 2),
    "copy from it": lambda t: torch.empty(t.shape, device="cuda").copy_(t),
    "copy to it": lambda t: t.copy_(torch.ones(t.shape)),
    "fill": lambda t: t.zero_(),
    "save": lambda t: torch.save({"weight": t}, io.BytesIO()),
    "save a parameter": lambda t: torch.save(torch.nn.Parameter(t), io.BytesIO()),
    "pickle": lambda t: pickle.dumps(t),
}


def freed(is_known, part):
    flat = torch.ones(2**19, device="cuda")
    if not is_known:
        flat = torch.nn.Parameter(flat).detach() * torch.nn.Parameter(flat)
    view = flat.detach()[part]
    flat.untyped_storage().resize_(0)
    return view


@pytest.mark.parametrize("route", ROUTES)
def test_each_route_names_its_line(route):
    use = ROUTES[route]
    line = f"test_freed_storages.py:{use.__code__.co_firstlineno} "
    for is_known in (True, False):
        for part in (slice(None), slice(2**17, None), slice(8, 12)):
            with pytest.raises(InspectorError, match=f"{line}.* has been freed"):
                use(freed(is_known, part))


@pytest.mark.parametrize("read", [torch.Tensor.item, float, bool, print])
def test_one_number(read):
    with pytest.raises(InspectorError, match="has been freed"):
        read(freed(True, 5))


def test_a_freed_tensor_on_the_host_is_not_uploaded():
    view = torch.ones(64)[8:]
    view.untyped_storage().resize_(0)
    with pytest.raises(InspectorError, match="has been freed"):
        view.cuda()


def test_it_keeps_its_shape_and_works_again_with_a_storage():
    view = freed(True, slice(8, 12))
    assert torch.zeros_like(view).tolist() == [0] * 4
    view.untyped_storage().resize_(2**21)
    assert view.fill_(3).tolist() == [3] * 4

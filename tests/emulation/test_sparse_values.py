"""Sparse kernels give the CPU's sizes and values, and never zeros that pass for true ones."""

import pytest
import torch

from inspector.emulation import caveats

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.emulated,
    pytest.mark.filterwarnings("ignore:Sparse"),
]

EXPRESSIONS = """
    a.to_dense(), c.to_dense(), c.to_sparse_csc().to_dense(), c.to_sparse_coo().to_dense()
    torch.sparse.mm(a, x), a @ x, c @ x, x.T @ a, x.T @ c, a @ x[:, 0], c @ x[:, 0]
    torch.addmm(x, a, x, beta=2), torch.addmm(x, c, x), x.clone().addmm_(a, x)
    torch.bmm(torch.stack([a, b]), torch.stack([x, x]))
    a.to_dense() + b, a.to_dense().add_(b, alpha=2), a.to_dense() - b, a.to_dense() + c
    (a + b).coalesce(), (a - b).coalesce(), (a * 2).to_dense(), (a * b.to_dense()).to_dense()
    a.to_dense().sparse_mask(b).to_dense()
    torch.sparse.mm(a, b), (a @ a @ a).coalesce().indices()
    (c @ c).to_dense(), (c @ c).values().shape, (c + c @ c).to_dense()
    a.index_select(0, torch.tensor([1, 1, 5], device=a.device)).coalesce()
    torch.sparse.sum(a, 1).to_dense(), torch.sparse.sum(a), a.sum(0).to_dense()
    (a @ (a @ x[:, :1]) > 0).nonzero()
    torch.cat([a, b]).to_dense(), a.t().to_dense(), a.bool().to_dense()
""".strip().splitlines()


def operands(device):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.rand(2, 20, 20, generator=generator) < 0.1).float()
    x = torch.randn(20, 3, generator=generator)
    tensors = {"a": a.to_sparse(), "b": b.to_sparse(), "c": a.to_sparse_csr(), "x": x}
    return {name: each.to(device) for name, each in tensors.items()} | {"torch": torch}


def codes(noted):
    return [each.code for each in noted.notices()]


@pytest.mark.parametrize("expression", [line.strip() for line in EXPRESSIONS])
def test_values_are_the_cpus(expression):
    with caveats.collected() as noted:
        ours, theirs = (eval(expression, operands(device)) for device in ("cuda", "cpu"))
        torch.testing.assert_close(ours, theirs, check_device=False)
    assert not noted.supplied_notices()


@pytest.mark.parametrize("name", ["a", "c"])
def test_a_size_from_a_product_with_weights_is_unknown(name):
    weight = torch.nn.Parameter(torch.ones(20, 3, device="cuda"))
    with caveats.collected() as noted:
        scores = operands("cuda")[name] @ weight
        kept = scores[scores[:, 0] > 0.5]
    assert 0 < len(kept) < 20
    assert codes(noted) == ["unknown_size"]


def test_a_product_with_learned_values_has_its_true_size_and_a_gradient():
    host = operands("cpu")["a"]
    values = torch.nn.Parameter(host.values().cuda())
    with caveats.collected() as noted:
        learned = torch.sparse_coo_tensor(host.indices().cuda(), values, host.shape)
        product = torch.sparse.mm(learned, learned).coalesce()
        product.values().sum().backward()
    assert len(product.values()) == (host.to_dense() @ host.to_dense()).count_nonzero()
    assert values.grad.shape == values.shape
    assert codes(noted) == ["missing_workspace"]


def test_a_product_of_learned_edges_is_unknown():
    edges = torch.nn.Linear(3, 20, device="cuda")(torch.ones(2, 9, 3, device="cuda")).argmax(2)
    with caveats.collected() as noted:
        learned = torch.sparse_coo_tensor(edges, torch.ones(9, device="cuda"), (20, 20))
        torch.sparse.mm(learned, learned)
    assert noted.supplied_notices()


@pytest.mark.parametrize("name", ["a", "c"])
def test_training_on_a_fixed_graph_needs_no_notice(name):
    tensors = operands("cuda")
    layer, table = torch.nn.Linear(3, 3).cuda(), torch.nn.Embedding(20, 3, sparse=True).cuda()
    optimizer = torch.optim.SGD([*layer.parameters(), table.weight], 0.1)
    with caveats.collected() as noted:
        for _ in range(2):
            features = tensors["x"] + table(torch.arange(20, device="cuda"))
            torch.sparse.mm(tensors[name], layer(features)).sum().backward()
            optimizer.step()
    assert codes(noted) == []

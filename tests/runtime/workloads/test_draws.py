"""Each way to drop a layer at random has an extreme at which none is dropped."""

import random
from random import random as imported_by_name

import numpy as np
import pytest
import torch
from torch import nn

from inspector.runtime.workloads.draws import ForcedDraws

DEPTH = 20
DROPS = {
    "torch.rand": lambda: torch.rand([]) < 0.5,
    "above": lambda: torch.rand(1).item() > 0.5,
    "bfloat16": lambda: torch.rand([], dtype=torch.bfloat16) < 0.9,
    "bernoulli": lambda: torch.bernoulli(torch.tensor(0.5)),
    "torch.randint": lambda: torch.randint(2, 6, (1,)) < 5,
    "uniform_": lambda: torch.empty(DEPTH).uniform_(1, 3)[3] < 2.5,
    "random": lambda: random.random() < 0.9,
    "by name": lambda: imported_by_name() < 0.5,
    "choice": lambda: random.choice([True, False]),
    "numpy": lambda: np.random.uniform(0, 1) < 0.5,
    "a numpy array": lambda: np.random.rand(DEPTH)[3] < 0.5,
}


class Dropping(nn.ModuleList):
    def __init__(self, drops):
        super().__init__(nn.Identity() for _ in range(DEPTH))
        self.drops = drops

    def forward(self):
        return sum(not self.drops() for _ in self)


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    np.random.seed(0)


@pytest.mark.parametrize("name", DROPS)
def test_one_extreme_runs_every_layer(name):
    model, counts = Dropping(DROPS[name]), set()
    draws = ForcedDraws(model)
    with draws.installed():
        for is_high in (True, False):
            draws.begin_step(is_high)
            counts.add(model())
    assert counts == {0, DEPTH} and draws.has_drawn
    assert len({model() for _ in range(20)}) > 2 and "uniform_" not in vars(torch.Tensor)


def test_a_loop_that_draws_again_ends_and_data_stays_random():
    draws = ForcedDraws(Dropping(None))
    draws.begin_step(True)
    with draws.installed():
        assert len(torch.rand(1000).unique()) > 900 and not draws.has_drawn
        first = random.randint(0, 3)
        assert any(random.randint(0, 3) != first for _ in range(10_000))

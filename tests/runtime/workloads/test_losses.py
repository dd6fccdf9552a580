"""The loss that is assumed for a model that returns none."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from inspector.runtime.workloads.losses import AssumedLoss
from inspector.runtime.workloads.step import Step

TOKENS, IMAGES = torch.zeros(2, 5, dtype=torch.long), torch.ones(2, 3, 8, 8)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(50, 8), nn.LayerNorm(8)

    def forward(self, tokens):
        return {"logits": self.norm(self.embed(tokens)) @ self.embed.weight.T}


def assumed(model, x):
    loss = AssumedLoss(Step(model, (x,)))
    return loss, loss(model(x))


@pytest.mark.parametrize(
    ("layers", "x", "classes"),
    [
        ([nn.Embedding(50, 8), nn.Linear(8, 50)], TOKENS, 50),
        ([nn.Embedding(50, 8), nn.LayerNorm(8), nn.Linear(8, 7)], TOKENS, 7),
        ([Tied()], TOKENS, 50),
        ([nn.Flatten(), nn.Linear(192, 10)], IMAGES, 10),
        ([nn.Conv2d(3, 21, 1), nn.Upsample(scale_factor=2)], IMAGES, 21),
        ([nn.Embedding(50, 8), nn.Linear(8, 8), nn.LayerNorm(8)], TOKENS, None),  # features
        ([nn.Conv2d(3, 3, 1)], IMAGES, None),  # a denoiser
        ([nn.Flatten(), nn.Linear(192, 1)], IMAGES, None),  # a regression
    ],
)
def test_what_looks_like_classes(layers, x, classes):
    loss, value = assumed(nn.Sequential(*layers), x)
    assert (loss.kind, loss.classes) == ("cross_entropy" if classes else "sum", classes)
    assert value.dim() == 0 and value.requires_grad


def test_it_is_the_cross_entropy_that_a_script_would_compute():
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50))
    expected = F.cross_entropy(model(TOKENS).flatten(0, 1), TOKENS.flatten())
    assert assumed(model, TOKENS)[1] == expected


def test_a_models_own_loss_is_left_alone():
    loss, own = AssumedLoss(Step(Tied())), torch.ones(())
    assert loss({"loss": own, "logits": torch.ones(2, 50)}) is own and loss.kind == "own"


@pytest.mark.parametrize(
    ("returned", "kind", "terms"),
    [
        (lambda logits, loss, aux: {"loss_box": aux, "loss_class": loss}, "own", (1, 1)),
        (lambda logits, loss, aux: (aux, loss), "own", (1, 1)),
        (lambda logits, loss, aux: (logits, loss), "own", (1, 0)),
        (lambda logits, loss, aux: (loss, logits.softmax(-1), aux.detach()), "own", (1, 0)),
        (lambda logits, loss, aux: (logits, aux), "cross_entropy", (1, 1)),
        (lambda logits, loss, aux: (aux, logits), "cross_entropy", (1, 1)),
        (lambda logits, loss, aux: (logits, loss.detach()), "cross_entropy", (1, 0)),
    ],
)
def test_scalars_are_the_loss_if_they_train_every_weight(returned, kind, terms):
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50))
    logits = model[1](hidden := model[0](TOKENS))
    loss, aux = F.cross_entropy(logits.flatten(0, 1), TOKENS.flatten()), hidden.square().mean()
    found = AssumedLoss(Step(model, (TOKENS,)))
    torch.testing.assert_close(found(returned(logits, loss, aux)), terms[0] * loss + terms[1] * aux)
    assert found.kind == kind

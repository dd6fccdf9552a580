"""A file from before a field existed loads as if it had been written today."""

import json
import random

import pytest
import torch
from torch import nn

import inspector
from inspector.results import audit
from inspector.results.result import document_of


class Skipping(nn.Linear):
    def forward(self, x):
        return super().forward(x) if random.random() < 2 else x


@pytest.mark.parametrize("layer", [Skipping, nn.Linear])
def test_a_draw_in_python_is_known_without_its_field(layer, tmp_path):
    profile = inspector.inspect(nn.Sequential(layer(4, 4), nn.Tanh()), torch.ones(2, 4))
    data = json.loads(json.dumps(document_of(profile)))
    today = {call["module"]: call.pop("draws_in_python") for call in data["graph"]["module_calls"]}
    assert today == {"": layer is Skipping, "0": layer is Skipping, "1": False}
    (tmp_path / "profile.json").write_text(json.dumps(data))
    calls = document_of(inspector.load(tmp_path))["graph"]["module_calls"]
    assert {call["module"]: call["draws_in_python"] for call in calls} == today


def test_the_functions_of_an_audit_are_known_without_their_field(tmp_path):
    frozen = nn.BatchNorm2d(8).eval().requires_grad_(False)
    model = nn.Sequential(nn.Conv2d(8, 8, 1), frozen)
    data = dict(audit.document_of(inspector.audit(model, torch.randn(2, 8, 16, 16))))
    assert data.pop("functions") == ["without_saving"]
    (tmp_path / "audit.json").write_text(json.dumps(data))
    assert inspector.load(tmp_path).attrs["functions"] == ["without_saving"]

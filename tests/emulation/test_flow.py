"""Following a value raises nothing, whatever the source. It runs inside the user's program."""

import argparse
import ast
import dataclasses
import random
import sys

import pytest
import torch

from inspector.emulation.decisions import flow
from inspector.emulation.decisions.flow import Caller, Form, Taint, ValueFlow
from inspector.emulation.decisions.syntax import source_of


@pytest.mark.parametrize(
    "module", [argparse, dataclasses, flow, sys.modules[torch.optim.LBFGS.__module__]]
)
def test_from_any_node_of_real_code(module):
    source, draw = source_of(module.__file__, vars(module)), random.Random(0)
    nodes = [each for each in source.parents if isinstance(each, ast.expr | ast.stmt)]
    frame = type("Frame", (), {"f_globals": vars(module), "f_code": sys._getframe().f_code})
    lines = set()
    for node in draw.sample(nodes, 40):
        callers = [Caller(source, each, frame) for each in (node, draw.choice(nodes))]
        taint = Taint(draw.choice(list(Form)))
        for decision in (
            ValueFlow(callers, libraries_decide=True).of_value(taint, draw.random() < 0.5),
            ValueFlow(callers, libraries_decide=True).of_count(source.line_of(node)),
        ):
            lines.add(decision and decision.line.rpartition(":")[0])
    assert lines == {None, module.__file__}

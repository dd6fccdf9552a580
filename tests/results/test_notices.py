"""A notice has a code and fields, and its sentence is written in one place."""

import ast
import json
import string

import pytest
import torch
from torch import nn

import inspector
from inspector.results.notices import SENTENCES, notice
from tests.support.models import Lambda
from tests.support.paths import PACKAGE
from tests.support.source import syntax_nodes

MAKERS = {"notice", "_notice", "note", "note_stand_in"}


def notice_calls(nodes):
    return [
        node
        for node in nodes
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in MAKERS
    ]


@pytest.fixture(scope="module")
def modules():
    """The syntax nodes of each module that makes a notice."""
    parsed = {path: syntax_nodes(path) for path in PACKAGE.rglob("*.py")}
    return {path: nodes for path, nodes in parsed.items() if notice_calls(nodes)}


def test_each_call_gives_a_known_code_and_the_fields_of_its_sentence(modules):
    """Many notices are rare, so a wrong name might first raise in a user's run."""
    checked = 0
    for path, nodes in modules.items():
        for call in notice_calls(nodes):
            if call.args and isinstance(call.args[0], ast.Constant):
                code, where = call.args[0].value, f"{path}:{call.lineno}"
                assert code in SENTENCES, where
                wanted = {name for _, name, _, _ in string.Formatter().parse(SENTENCES[code])}
                assert {keyword.arg for keyword in call.keywords} == wanted - {None}, where
                checked += 1
    assert checked > len(SENTENCES) // 2


def test_every_sentence_is_used(modules):
    """Any string of such a module counts, since a code can reach the call through a variable."""
    nodes = (node for nodes in modules.values() for node in nodes)
    strings = {node.value for node in nodes if isinstance(node, ast.Constant)}
    assert SENTENCES.keys() - strings == set()


def test_a_size_is_shown_with_its_unit_and_kept_in_bytes():
    made = notice("borrowed_late", bytes=3 * 2**20)
    assert made.text.startswith("3.0 MiB from NumPy")
    assert dict(made.fields) == {"bytes": 3 * 2**20}


def overwrite(model, x):
    hidden = model.layer(x)
    unused = hidden.exp()
    unused.add_(1)
    return hidden.sum()


def overwriting():
    return Lambda(overwrite, layer=nn.Linear(4, 4)), torch.ones(4)


def a_profile():
    return inspector.inspect(*overwriting())


def a_plan():
    return inspector.plan(a_profile(), "1GiB")


def a_run():
    model = nn.Linear(4, 4)
    with pytest.raises(ValueError), inspector.track(model) as run:
        model(torch.ones(4))
        raise ValueError("a bad batch")
    return run


LINE = overwrite.__code__.co_firstlineno
OVERWRITTEN = {"source": f"{__file__}:{LINE + 3}", "node": f"exp_1 ({__file__}:{LINE + 2})"}


@pytest.mark.parametrize(
    ("make", "code", "fields"),
    [
        (a_profile, "overwritten_save", OVERWRITTEN),
        (a_plan, "overwritten_save", OVERWRITTEN),
        (a_run, "block_raised", {"error": "ValueError: a bad batch"}),
    ],
)
def test_a_notice_survives_saving_and_loading(make, code, fields, tmp_path):
    result = make()
    result.save(tmp_path / "first.json")
    loaded = inspector.load(tmp_path / "first.json")
    loaded.save(tmp_path / "second.json")
    text = SENTENCES[code].format(**fields)
    document = json.loads((tmp_path / "second.json").read_text())
    assert document["notice_codes"] == [{"code": code, "fields": fields, "text": text}]
    assert document["notices"] == [text]
    if make is not a_plan:  # a plan has its notices only in its summary
        assert loaded.notices == result.notices == [text]


def test_an_audit_keeps_its_notices(run):
    status, _, error = run(f"{__name__}:overwriting", "--out", "out", command="audit")
    assert status == 0, error
    attrs = inspector.load("out/audit.json").attrs
    text = SENTENCES["overwritten_save"].format(**OVERWRITTEN)
    assert attrs["notices"] == [text]
    assert attrs["notice_codes"] == [
        {"code": "overwritten_save", "fields": OVERWRITTEN, "text": text}
    ]

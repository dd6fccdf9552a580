"""Telling a check that insists on a package from one that has a fallback."""

import runpy

import pytest

from inspector.emulation.packages.checks import insists

PRELUDE = "import sys\nyes, no, has_flash_3, has_sdpa = True, False, lambda: False, lambda: True\n"
PROGRAMS = [
    "look()",
    "if not look():\n    raise ValueError",
    "if look() is None:\n    print('Install it')\n    sys.exit(1)",
    "if look() is not None:\n    pass\nelse:\n    raise ValueError",
    "if look():\n    raise ValueError",
    "if not look():\n    print('Using sdpa')",
    "if not look():\n    if no:\n        raise ValueError",
    "assert look(), 'Install it'",
    "assert not look()",
    "if yes and not look():\n    raise ValueError",
    "if not look() and no:\n    raise ValueError",
    "if not look() or no:\n    raise ValueError",
    "if not (look() or has_flash_3()):\n    raise ValueError",
    "if not look() and not has_flash_3():\n    raise ValueError",
    "if not (look() or has_sdpa()):\n    raise ValueError",
    "found = look()\nif not found:\n    raise ValueError",
    "found = look()\nif no and not found:\n    raise ValueError",
    "found = look()\nif not yes:\n    raise ValueError",
    "found = look()\nfound = yes\nassert found",
    "if no:\n    found = no\nelse:\n    found = look() or has_flash_3()\nassert found",
    "def has():\n    return look() is not None\nassert has()",
    "def has():\n    return look() is not None\nfound = has()",
    "try:\n    assert look()\nexcept AssertionError:\n    pass",
    "def need():\n    if not look():\n        raise ImportError\n"
    "try:\n    need()\nexcept ImportError:\n    pass",
]


@pytest.mark.parametrize("source", PROGRAMS, ids=range(len(PROGRAMS)))
def test_it_insists_if_python_then_ends_the_program(source, tmp_path):
    (script := tmp_path / "train.py").write_text(PRELUDE + source)
    # The check is one of Inspector's own functions, whose frames do not count.
    names = {"__name__": "inspector", "insists": insists, "answers": (answers := [])}
    look = eval("lambda: answers.append(insists(None))", names)
    try:
        runpy.run_path(str(script), {"look": look})
    except (Exception, SystemExit):
        assert answers == [True]
    else:
        assert answers == [False]

"""Telling a program that needs a package from one that only looks for it."""

import importlib.abc
import runpy
import sys

import pytest

from inspector.emulation.packages.fallbacks import has_fallback

LOAD = "def load(**options):\n    import absent_kernels\n"
PROGRAMS = {
    "import absent_kernels": False,
    "try:\n    import absent_kernels\nexcept ImportError:\n    pass": True,
    "try:\n    from absent_kernels import f\nexcept:\n    f = None": True,
    "try:\n    import absent_kernels\nexcept (OSError, Exception):\n    pass": True,
    "try:\n    __import__('absent_kernels')\nexcept Exception:\n    pass": True,
    "import contextlib\nwith contextlib.suppress(ImportError):\n    import absent_kernels": True,
    "from importlib.util import find_spec\n"
    "try:\n    found = find_spec('absent_kernels.part')\nexcept Exception:\n    pass": True,
    "import contextlib\nwith contextlib.nullcontext():\n    import absent_kernels": False,
    "try:\n    import absent_kernels\nexcept KeyError:\n    pass": False,
    "try:\n    import absent_kernels\nfinally:\n    pass": False,
    "try:\n    import absent_kernels\nexcept ImportError:\n    raise RuntimeError('need')": False,
    "import sys\ntry:\n    import absent_kernels\nexcept ImportError:\n    sys.exit(1)": False,
    "try:\n    import absent_kernels\nexcept ImportError:\n    assert False": False,
    "try:\n    import absent_too\nexcept ImportError:\n    import absent_kernels": False,
    "try:\n    pass\nexcept ImportError:\n    pass\nelse:\n    import absent_kernels": False,
    "try:\n    def f():\n        with open(__file__):\n            import absent_kernels\n"
    "except ImportError:\n    pass\nf()": False,
    "try:\n    try:\n        import absent_kernels\n    except ImportError:\n        raise\n"
    "except ImportError:\n    pass": True,
    LOAD + "try:\n    load()\nexcept ImportError:\n    pass": True,
    LOAD + "try:\n    load()\nexcept Exception:\n    print('failed')\n    raise": False,
    "def load(is_fast):\n    if is_fast:\n        import absent_kernels\n"
    "try:\n    model = load(True)\nexcept Exception:\n    model = load(False)": True,
}


@pytest.fixture
def answers(monkeypatch):
    found = []

    class Asking(importlib.abc.MetaPathFinder):
        def find_spec(self, name, path=None, target=None):
            if name == "absent_kernels":
                found.append(ask())

    # Called as if from Inspector's own finder, whose frames do not count.
    monkeypatch.setitem(globals(), "__name__", "inspector")
    ask = has_fallback
    monkeypatch.setattr(sys, "meta_path", [Asking(), *sys.meta_path])
    return found


def survives(run):
    try:
        run()
    except BaseException:
        return False
    return True


@pytest.mark.parametrize(("source", "expected"), PROGRAMS.items(), ids=range(len(PROGRAMS)))
def test_the_answer_is_what_python_then_does(source, expected, answers, tmp_path):
    (script := tmp_path / "train.py").write_text(source)
    assert answers == [] and survives(lambda: runpy.run_path(str(script))) == expected
    assert answers == [expected]


def test_a_handler_that_only_reports_any_error_is_no_fallback(answers, tmp_path):
    source = LOAD + "try:\n    result = load()\nexcept Exception as error:\n    result = str(error)"
    (script := tmp_path / "train.py").write_text(source)
    runpy.run_path(str(script))
    assert answers == [False]


@pytest.mark.parametrize("source", list(PROGRAMS)[:2])
def test_code_without_a_source(source, answers):
    assert [survives(lambda: exec(source, {}))] == answers

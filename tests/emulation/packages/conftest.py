import sys

import pytest

from inspector.emulation.packages.flash_attn import in_transformers


def forget_flash_attn():
    for name in [name for name in sys.modules if name.startswith("flash_attn")]:
        del sys.modules[name]


@pytest.fixture(autouse=True)
def nothing_has_asked_for_flash_attn(monkeypatch):
    monkeypatch.setattr(in_transformers, "_is_requested", False)
    forget_flash_attn()
    yield
    forget_flash_attn()

import pytest


@pytest.fixture
def a_gpu_only_if_marked(request, monkeypatch):
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

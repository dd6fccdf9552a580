"""An emulated model is saved as holes, and what a script may depend on keeps its values."""

import gzip
import io
import os
import resource
import shutil

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

pytestmark = [pytest.mark.cuda, pytest.mark.emulated]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    torch.cuda.empty_cache()


def test_a_large_model_takes_neither_disk_nor_ram():
    from lightning.fabric.plugins.io import TorchCheckpointIO

    state = {str(n): torch.empty(2**29, dtype=torch.bfloat16, device="cuda") for n in range(16)}
    allocated = torch.cuda.memory_allocated()
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    torch.save({"model": state, "generator": torch.get_rng_state()}, "model.pt")
    safetensors.torch.save_file(state, "model.safetensors")
    with open("no_suffix", "wb") as file:
        torch.save(state, file)
    torch.save(state, "legacy", _use_new_zipfile_serialization=False)
    TorchCheckpointIO().save_checkpoint(state, "last.ckpt")
    shutil.copy("model.pt", "best.pt")
    for name in os.listdir():
        assert os.stat(name).st_size > 16 * 2**30 and os.stat(name).st_blocks * 512 < 2**22, name
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_kib < 2**17
    loaded = torch.load("best.pt", mmap=True, map_location="cpu")
    assert loaded["generator"].equal(torch.get_rng_state())
    del state
    assert torch.cuda.memory_allocated() == allocated - 16 * 2**30


def test_values_on_the_cpu_and_small_integers_are_kept():
    state = {
        "features": torch.rand(2**24 + 1),
        "half": torch.ones(3).bfloat16(),
        "nothing": torch.ones(0),
        "zeros": torch.zeros(2**25),
        "step": torch.tensor(5, device="cuda"),
    }
    torch.save(state, "a.pt")
    safetensors.torch.save_file(state, "a.safetensors", metadata={"step": "5"})
    torch.save(state, buffer := io.BytesIO())
    buffer.seek(0)
    for loaded in (
        torch.load("a.pt"),
        safetensors.torch.load_file("a.safetensors"),
        torch.load(buffer),
    ):
        torch.testing.assert_close(loaded, state, rtol=0, atol=0, check_device=False)
    assert all(os.stat(name).st_blocks * 512 < 2**26 + 2**20 for name in os.listdir())
    with safetensors.safe_open("a.safetensors", "pt") as file:
        assert file.metadata() == {"step": "5"}


def test_files_and_tensors_that_cannot_have_holes():
    state = {"weight": torch.ones(2**15, device="cuda"), "step": 3}
    with gzip.open("a.gz", "wb") as file:
        torch.save(state, file)
    with open("b.pt", "ab") as file:
        torch.save(state, file)
    ragged = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
    torch.save({**state, "ragged": ragged}, "c.pt")
    with gzip.open("a.gz") as file:
        for source in (io.BytesIO(file.read()), "b.pt", "c.pt"):
            assert torch.load(source)["weight"].shape == (2**15,)


def test_a_distributed_checkpoint_leaves_the_weights_out():
    state = {"large": torch.empty(2**30, device="cuda"), "small": torch.ones(3), "step": 3}
    dcp.save(state, checkpoint_id="sharded", no_dist=True)
    assert sum(each.stat().st_size for each in os.scandir("sharded")) < 2**20
    loaded = {**state, "small": torch.zeros(3), "step": 0}
    dcp.load(loaded, checkpoint_id="sharded", no_dist=True)
    assert loaded["step"] == 3 and loaded["small"].tolist() == [1, 1, 1]

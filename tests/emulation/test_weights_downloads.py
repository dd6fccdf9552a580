"""Weights are downloaded only for a model that the CPU computes with, which gets their values.

The Hub is a server of the test's own. One emulating child is its client: this file, as a program.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from inspector.emulation import caveats
from tests.support.loading import downloaded_weights, hub, peak_ram, played

IMAGES = torch.linspace(0, 1, 3 * 64 * 64).view(1, 3, 64, 64)
IDS = torch.arange(8)[None]


def from_transformers():
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained("me/llama").double()


def from_timm(name="hf-hub:me/resnet"):
    import timm

    return timm.create_model(name, pretrained=True)


def from_torchvision():
    from torchvision import models

    weights = models.SqueezeNet1_1_Weights.DEFAULT
    weights.value.url = os.environ["HF_ENDPOINT"] + "/me/squeezenet/resolve/main/weights.pth"
    return models.squeezenet1_1(weights=weights, progress=False)


LOADS = {"transformers": from_transformers, "timm": from_timm, "torchvision": from_torchvision}


def output(model):
    with torch.inference_mode():
        result = model.eval()(IDS).logits if hasattr(model, "generate") else model.eval()(IMAGES)
    return result.flatten().tolist()


def publish(folder):
    """It gives each model's output."""
    import timm
    import torchvision
    import transformers

    sizes = {"vocab_size": 300, "hidden_size": 128, "intermediate_size": 256}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    (llama := transformers.LlamaForCausalLM(config)).save_pretrained(folder / "llama")
    resnet = timm.create_model("test_resnet")
    resnet(IMAGES)  # its buffers now differ from a new model's, as its small weights do
    timm.models._hub.save_for_hf(resnet, folder / "resnet", safe_serialization=True)
    (folder / "squeezenet").mkdir()
    squeezenet = torchvision.models.squeezenet1_1()
    torch.save(squeezenet.state_dict(), folder / "squeezenet/weights.pth")
    return dict(zip(LOADS, map(output, (llama.double(), resnet, squeezenet)), strict=True))


def with_notices(load):
    with caveats.collected() as noted:
        values = output(load())
    return values, [each.code for each in noted.notices()]


def changed_before_its_forward():
    model = from_timm()
    torch.nn.init.zeros_(model.fc.weight)
    torch.nn.init.constant_(model.fc.bias, 3)
    return model


def play(folder):
    os.chdir(folder)
    for load in LOADS.values():
        load().cuda()
    before = peak_ram()
    large = from_timm("vit_huge_patch14_224.orig_in21k").cuda()
    seen = {"added RAM": peak_ram() - before, "bytes": sum(w.nbytes for w in large.parameters())}
    seen["for the GPU"] = downloaded_weights()
    seen["changed"] = with_notices(changed_before_its_forward)
    shutil.rmtree("cache")
    seen["downloaded"] = {name: with_notices(load) for name, load in LOADS.items()}
    seen["for the CPU"] = downloaded_weights()
    seen["cached"] = {name: with_notices(load) for name, load in LOADS.items()}
    seen["folder"] = with_notices(lambda: from_timm("local-dir:hub/resnet"))
    os.remove("hub/resnet/model.safetensors")
    seen["config only"] = with_notices(lambda: from_timm("local-dir:hub/resnet"))[1]
    shutil.rmtree("cache")
    seen["not on the Hub"] = with_notices(from_timm)[1]
    Path("seen.json").write_text(json.dumps(seen))


@pytest.mark.slow
@pytest.mark.starts_emulation
def test_only_the_cpu_needs_a_download(tmp_path):
    expected = publish(tmp_path / "hub")
    with hub(tmp_path) as variables:
        seen = played(__file__, tmp_path, **variables)

    assert seen["for the GPU"] == []
    assert seen["added RAM"] < seen["bytes"] / 4
    assert seen["for the CPU"] == ["model.safetensors", "model.safetensors", "weights.pth"]
    for name, values in expected.items():
        assert any(values)
        for source in ("downloaded", "cached"):
            assert seen[source][name] == [pytest.approx(values, abs=1e-4), []], (name, source)
    assert seen["folder"] == [pytest.approx(expected["timm"], abs=1e-4), []]
    assert set(seen["changed"][0]) == {3}
    assert seen["config only"] == seen["not on the Hub"] == ["blank_weights"]


if __name__ == "__main__":
    play(Path(sys.argv[1]))

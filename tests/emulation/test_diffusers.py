"""diffusers' `from_pretrained` without weights is compared with the library's own loader.

One emulating child does all the loading: this file, as a program.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from inspector.emulation import caveats
from tests.support.loading import downloaded_weights, hub, on_the_gpu, own_loader, peak_ram, played

diffusers = pytest.importorskip("diffusers")

UNET = {
    "block_out_channels": [64],
    "layers_per_block": 1,
    "down_block_types": ["DownBlock2D"],
    "up_block_types": ["UpBlock2D"],
}


def unet(name="pipeline", subfolder="unet", **options):
    return diffusers.UNet2DModel.from_pretrained(name, subfolder=subfolder, **options)


def in_a_pipeline(name="pipeline", **options):
    return diffusers.DiffusionPipeline.from_pretrained(name, **options)


def in_four_bits(name, **options):
    if name == "pipeline":
        options["quantization_config"] = diffusers.BitsAndBytesConfig(load_in_4bit=True)
    return unet(name, torch_dtype=torch.bfloat16, **options)


HALF = {"variant": "fp16", "torch_dtype": torch.float16}
LOADS = {
    "as stored": lambda: unet().cuda(),
    "converted while moved": lambda: unet().to("cuda", torch.bfloat16),
    "a variant": lambda: unet(**HALF).cuda(),
    "device_map": lambda: unet(device_map="cuda", torch_dtype=torch.bfloat16),
    "made with weights": lambda: unet(low_cpu_mem_usage=False).cuda(),
    "shards": lambda: unet("shards", None).cuda(),
    "torch's format": lambda: unet("pickled", None).cuda(),
    "a pipeline": lambda: in_a_pipeline(**HALF).to("cuda").unet,
    "quantized now": lambda: in_four_bits("pipeline"),
    "stored quantized": lambda: in_four_bits("quantized", subfolder=None),
}


def output(model):
    with torch.no_grad(), caveats.collected() as noted:
        values = model(torch.ones(1, 3, 4, 4), 1).sample.flatten().tolist()
    return values, [each.code for each in noted.notices()]


def play(folder):
    def describe_all():
        return {name: on_the_gpu(load)[1] for name, load in LOADS.items()}

    assert diffusers.DiffusionPipeline  # its module imports the models' while it is half made
    os.chdir(folder / "hub")
    with own_loader(diffusers.ModelMixin):
        in_four_bits("pipeline").save_pretrained("quantized")
        seen = {"real": describe_all()}
    seen.update(files=describe_all(), CPU=[output(unet()), output(unet("shards", None))])
    weights = shutil.ignore_patterns("*.safetensors", "*.bin")
    os.chdir(shutil.copytree(".", folder / "configs", ignore=weights))
    seen.update(configs=describe_all(), blank=output(unet())[1])

    in_a_pipeline("me/pipeline", **HALF).to("cuda")
    unet("me/shards", None).cuda()
    seen["for the GPU"] = downloaded_weights()
    seen["CPU"] += [output(in_a_pipeline("me/pipeline").unet), output(unet("me/shards", None))]

    Path("large").mkdir()
    Path("large/config.json").write_text(json.dumps({"_class_name": "UNet2DModel"}))
    before = peak_ram()
    seen["bytes"] = sum(weight.nbytes for weight in unet("large", None).cuda().parameters())
    seen["added RAM"] = peak_ram() - before
    (folder / "seen.json").write_text(json.dumps(seen))


@pytest.mark.slow
@pytest.mark.starts_emulation
def test_against_the_real_loader(tmp_path, subtests):
    model, folder = diffusers.UNet2DModel(**UNET), tmp_path / "hub"
    expected = output(model)[0]
    pipeline = diffusers.DDPMPipeline(model, diffusers.DDPMScheduler())
    pipeline.save_pretrained(folder / "pipeline")
    model.save_pretrained(folder / "shards", max_shard_size="1MB")
    model.save_pretrained(folder / "pickled", safe_serialization=False)
    model.half().save_pretrained(folder / "pipeline/unet", variant="fp16")
    with hub(tmp_path) as variables:
        seen = played(__file__, tmp_path, **variables)

    for source in ("real", "files", "configs"):  # an emulated GPU saves in an order of its own
        events = seen[source]["stored quantized"]["allocations"]
        events[:] = sorted(each for each in events if each[0] == "alloc")
    for name in LOADS:
        assert seen["real"][name]["allocations"]
        for source in ("files", "configs"):
            with subtests.test(f"{name}, from {source}"):
                assert seen[source][name] == seen["real"][name]
    assert seen["for the GPU"] == []
    assert seen["CPU"] == 4 * [[pytest.approx(expected, abs=1e-4), []]]
    assert seen["blank"] == ["blank_weights"]
    assert seen["added RAM"] < seen["bytes"] / 3


if __name__ == "__main__":
    play(Path(sys.argv[1]))

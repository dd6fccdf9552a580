"""`from_pretrained` without weights is compared with transformers' own loader.

One emulating child does all the loading: this file, as a program. It loads each model with the
library's own loader, and then as any program would, from the files and from the config alone.
"""

import concurrent.futures
import contextlib
import copy
import gc
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from inspector.emulation import caveats
from inspector.emulation.pretrained import on_demand, placeholders
from inspector.emulation.pretrained.propagation import Propagation
from inspector.results.errors import InspectorError
from tests.support.loading import on_the_gpu, own_loader, peak_ram, played
from tests.support.paths import EXAMPLES, ROOT

MiB = 2**20
# Every matrix is large enough to be a placeholder.
SIZES = {
    "vocab_size": 600,
    "hidden_size": 256,
    "intermediate_size": 320,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def causal(name, **options):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(name, **options)


def auto(kind, name, **options):
    import transformers

    return getattr(transformers, f"AutoModel{kind}").from_pretrained(name, **options)


def with_lora():
    import peft

    return peft.get_peft_model(causal("llama"), peft.LoraConfig(modules_to_save=["lm_head"])).cuda()


def resized():
    model = causal("llama")
    model.resize_token_embeddings(608)
    return model.cuda()


def in_a_pipeline():
    import transformers

    return transformers.pipeline("text-generation", "llama", device=0).model


def in_trl():
    import datasets
    import trl

    data = datasets.Dataset.from_dict({"text": ["a a"]})
    return trl.SFTTrainer("llama", trl.SFTConfig("out"), train_dataset=data).model


LOADS = {
    "the config's dtype": lambda: causal("llama").to("cuda"),
    "another dtype": lambda: causal("llama", dtype=torch.float32).cuda(),
    "converted, then moved": lambda: causal("llama").half().cuda(),
    "converted while moved": lambda: causal("llama").to("cuda", torch.float32),
    "without blocking": lambda: causal("llama").to("cuda", torch.float32, non_blocking=True),
    "device_map": lambda: causal("llama", device_map="auto", dtype="float16"),
    "offloaded": lambda: causal("llama", device_map={"model": 0, "lm_head": "cpu"}),
    "overrides": lambda: causal("llama", num_hidden_layers=1, attn_implementation="eager").cuda(),
    "a new head": lambda: auto("ForSequenceClassification", "llama", num_labels=3).cuda(),
    "no head": lambda: auto("", "llama", device_map="cuda"),
    "tied": lambda: causal("tied", device_map="cuda"),
    "experts": lambda: causal("experts", device_map="cuda"),
    "shards": lambda: causal("shards", device_map="cuda"),
    "torch's format": lambda: causal("pickled", device_map="cuda"),
    "stored buffers": lambda: auto("", "resnet", device_map="cuda"),
    "a new adapter": with_lora,
    "a stored adapter": lambda: causal("adapter", device_map="cuda"),
    "more tokens": resized,
    "pipeline": in_a_pipeline,
    "TRL": in_trl,
}


def logits(model):
    with torch.inference_mode():
        return model(torch.arange(8)[None]).logits[..., :600].float()


def with_more_tokens():
    model = causal("llama")
    model.resize_token_embeddings(608)
    return logits(model)


def copied_before_a_change():
    student = causal("tied")
    teacher = copy.deepcopy(student)
    with torch.no_grad():
        student.lm_head.weight.mul_(2)
    return torch.cat([logits(teacher), logits(student)])


def in_a_thread():
    model = causal("llama", dtype=torch.float32)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return pool.submit(logits, model).result()


def saved_again():
    causal("llama", dtype=torch.float32).save_pretrained("again")
    return logits(causal("again"))


ON_THE_CPU = {
    "as stored": lambda: logits(causal("llama")),
    "another dtype": lambda: logits(causal("llama", dtype=torch.float32)),
    "converted twice": lambda: logits(causal("tied").bfloat16().float()),
    "experts": lambda: logits(causal("experts")),
    "shards": lambda: logits(causal("shards")),
    "torch's format": lambda: logits(causal("pickled", dtype=torch.float32)),
    "no forward": lambda: causal("llama").float().lm_head.weight.mean(0),
    "NumPy": lambda: causal("llama").float().lm_head.weight.detach().numpy()[0],
    "more tokens": with_more_tokens,
    "a copy": copied_before_a_change,
    "a thread": in_a_thread,
    "saved again": saved_again,
}


def on_the_cpu():
    with caveats.collected() as noted:
        values = {name: compute().tolist() for name, compute in ON_THE_CPU.items()}
    return values, noted.notices()


def save_models():
    import peft
    import tokenizers
    import transformers as hf

    llama = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES)).bfloat16()
    llama.generation_config.max_new_tokens = 7
    llama.save_pretrained("llama")
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, unk_token="a"))
    hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="a").save_pretrained("llama")
    llama.save_pretrained("shards", max_shard_size="1MB")
    llama.config.save_pretrained("pickled")
    torch.save(llama.state_dict(), "pickled/pytorch_model.bin")
    hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, tie_word_embeddings=True)).save_pretrained("tied")
    experts = hf.MixtralConfig(**SIZES, num_key_value_heads=4, num_local_experts=4)
    hf.MixtralForCausalLM(experts).save_pretrained("experts")
    hf.ResNetModel(hf.ResNetConfig(hidden_sizes=[256], depths=[1])).save_pretrained("resnet")
    peft.get_peft_model(causal("llama"), peft.LoraConfig()).save_pretrained("adapter")


def describe(load):
    model, placed = on_the_gpu(load)
    generation = getattr(model, "generation_config", None)
    return placed | {
        "class": type(model).__name__,
        "name": model.name_or_path,
        "config": model.config.to_json_string(),
        "attention": model.config._attn_implementation,
        "generation": generation and generation.to_json_string(),
        "training": model.training,
    }


def outcome(load):
    """The dtype or the refusal, and what was said on stderr."""
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            return str(load().dtype), said.getvalue()
        except InspectorError as error:
            return str(error), said.getvalue()


def added_ram():
    """For Llama 8B, whose embedding alone has 1,002 MiB."""
    before = peak_ram()
    model = causal(EXAMPLES / "llama-8b", dtype="bfloat16")
    model.resize_token_embeddings(128264)
    with torch.inference_mode():
        copy.deepcopy(model).half().to(torch.float32)
    assert next(iter(torch.utils.data.DataLoader([1], num_workers=1))) == 1
    model.to("cuda", torch.float16)
    return peak_ram() - before


def play(folder):
    from transformers import PreTrainedModel

    os.chdir(folder / "files")
    with own_loader(PreTrainedModel):
        assert not placeholders.are_in(causal("llama"))
        seen = {"real": {name: describe(load) for name, load in LOADS.items()}}
        seen["real CPU"] = on_the_cpu()
    seen["CPU"] = on_the_cpu()
    gc.collect()
    for source in ("files", "configs"):
        os.chdir(folder / source)
        seen[source] = {name: describe(load) for name, load in LOADS.items()}
    with caveats.collected() as noted:
        logits(causal("llama"))
    seen["without files"] = [each.code for each in noted.notices()]
    gc.collect()
    causal("llama", dtype=torch.float32).cuda()
    seen["modes left on"] = torch.overrides.has_torch_function((torch.ones(1),))
    seen["trained buffer"] = (
        auto("", "trained").embedder.embedder.normalization.running_mean[0].item()
    )
    on_disk = {"model": 0, "lm_head": "disk"}
    seen["outcomes"] = {
        "no dtype": outcome(lambda: causal(EXAMPLES / "gpt2-small")),
        "only the files' dtype": outcome(lambda: causal("untyped")),
        "pointer": outcome(lambda: causal("pointer")),
        "cut off": outcome(lambda: causal("cut")),
        "on the Hub": outcome(lambda: causal("me/llama", cache_dir="cache")),
        "quantized": outcome(lambda: causal("quantized")),
        "gguf": outcome(lambda: causal("llama", gguf_file="llama.gguf")),
        "disk": outcome(lambda: causal("llama", device_map=on_disk)),
        "disk, with files": outcome(lambda: causal("untyped", device_map=on_disk)),
    }
    seen["added RAM"] = added_ram()
    (folder / "seen.json").write_text(json.dumps(seen))


def save_odd_models():
    def with_config(name, **changes):
        path = Path(name, "config.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    for name in ("untyped", "pointer", "cut"):
        shutil.copytree("../files/llama", name)
    with_config("untyped", dtype=None)
    Path("pointer/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    os.truncate("cut/model.safetensors", 50_000)
    shutil.copytree("llama", "quantized")
    with_config("quantized", quantization_config={"quant_method": "bitnet"})
    commit = "0" * 40
    shutil.copytree("llama", f"cache/models--me--llama/snapshots/{commit}")
    os.mkdir("cache/models--me--llama/refs")
    Path("cache/models--me--llama/refs/main").write_text(commit)
    resnet = auto("", "../files/resnet")
    resnet.embedder.embedder.normalization.running_mean.fill_(3)
    resnet.save_pretrained("trained")


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    (folder / "files").mkdir()
    with contextlib.chdir(folder / "files"):
        save_models()
    weights = shutil.ignore_patterns("model*.safetensors*", "*.bin")
    with contextlib.chdir(shutil.copytree(folder / "files", folder / "configs", ignore=weights)):
        save_odd_models()
    return played(__file__, folder)


@pytest.mark.slow
@pytest.mark.starts_emulation
def test_against_the_real_loader(seen, subtests):
    """One test, so that only one of pytest's processes starts the child."""
    for name in LOADS:
        assert seen["real"][name]["allocations"]
        for source in ("files", "configs"):
            with subtests.test(f"{name}, from {source}"):
                assert seen[source][name] == seen["real"][name]
    for name in ON_THE_CPU:
        with subtests.test(f"{name}, on the CPU"):
            ours, real = (torch.tensor(seen[each][0][name]) for each in ("CPU", "real CPU"))
            assert real.any()
            torch.testing.assert_close(ours, real, rtol=0.02, atol=1e-3)
    assert (seen["CPU"][1], seen["without files"]) == ([], ["blank_weights"])
    assert not seen["modes left on"]
    assert seen["trained buffer"] == 3
    assert seen["added RAM"] < 200 * MiB

    outcomes = seen["outcomes"]
    assert outcomes["no dtype"][0] == "torch.float32"
    assert "has no dtype, so float32 is assumed" in outcomes["no dtype"][1]
    for name in ("only the files' dtype", "pointer", "cut off", "on the Hub", "disk, with files"):
        assert outcomes[name][0] == "torch.bfloat16"
        assert "inspector:" not in outcomes[name][1]
    assert "it is stored quantized" in outcomes["quantized"][0]
    assert "leave out gguf_file" in outcomes["gguf"][0]
    assert "pass max_memory" in outcomes["disk"][0]


def test_it_imports_no_library():
    code = (
        "import sys; from inspector.emulation.pretrained import load_shapes_only; "
        "load_shapes_only(); assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="emulation needs Linux")
@pytest.mark.parametrize(
    "compute",
    [
        lambda x: x.half(),
        lambda x: x.mT.clone(),
        lambda x: x.mT.contiguous(),
        lambda x: x.to(memory_format=torch.channels_last),
        lambda x: torch.cat([x, torch.ones(x.shape)], 1),
        lambda x: torch.stack(x.chunk(2)),
        lambda x: x.normal_(),
    ],
)
@pytest.mark.parametrize("inference", [False, True])
def test_what_comes_of_a_placeholder_is_one_with_the_usual_layout(compute, inference):
    shape = (4, 8, 32, 64)
    expected = compute(torch.ones(shape))
    with torch.inference_mode(inference), Propagation():
        result = compute(placeholders.zeros(shape, torch.float32))
    assert placeholders.is_placeholder(result) and not result.any()
    assert (result.shape, result.stride()) == (expected.shape, expected.stride())
    assert result.dtype is expected.dtype


@pytest.mark.skipif(sys.platform != "linux", reason="emulation needs Linux")
def test_conversions_wait_until_the_cpu_needs_them(tmp_path):
    def convert(x):
        y = torch.stack(x.half().chunk(2)).mT.contiguous()
        y[0] *= 2
        return y

    values = torch.randn(256, 256)
    (path := tmp_path / "weights").write_bytes(bytes(8) + values.numpy().tobytes())
    with path.open("rb") as file, Propagation():
        result = convert(placeholders.in_file(file, 8, values.shape, values.dtype))
    assert not result.any()
    try:
        on_demand.update()
        assert torch.equal(result, convert(values))
    finally:
        del result
        on_demand.update()
    assert not torch.overrides.has_torch_function((values,))


if __name__ == "__main__":
    play(Path(sys.argv[1]))

"""A quantized checkpoint from its config, against transformers' own loader on its files.

bitsandbytes writes its files itself. Those of FP8 and MXFP4 are written here, with the names and
shapes of Qwen's and OpenAI's. One emulating child does the loading: this file, as a program.
"""

import json
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from inspector.results.errors import InspectorError
from tests.support.loading import on_the_gpu, own_loader, peak_ram, played

SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "dtype": "bfloat16",
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
BITSANDBYTES = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"},
    "int8": {"load_in_8bit": True, "llm_int8_skip_modules": ["lm_head", "o_proj"]},
}
GPT_OSS_20B_BYTES = 13_761_264_768  # `total_size` in its model.safetensors.index.json


def causal(name, dequantizing=None, **options):
    import transformers

    if dequantizing:
        options["quantization_config"] = getattr(transformers, dequantizing)(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(name, **options)


LOADS = {
    **{name: lambda name=name: causal(name, device_map="cuda") for name in BITSANDBYTES},
    "nf4 in another dtype": lambda: causal("nf4", device_map="cuda", dtype="float32"),
    "FP8": lambda: causal("fp8", device_map="cuda"),
    "FP8 experts": lambda: causal("fp8-experts", device_map="cuda"),
    "FP8, dequantized": lambda: causal("fp8-experts", "FineGrainedFP8Config", device_map="cuda"),
    "MXFP4, dequantized": lambda: causal("mxfp4", "Mxfp4Config", device_map="auto"),
    "MXFP4, dequantized on the CPU": lambda: causal("mxfp4", "Mxfp4Config").cuda(),
}


def in_fp8(name, weight):
    if not name.endswith(("_proj.weight", ".w1.weight", ".w2.weight", ".w3.weight")):
        return {name: weight}
    scales = torch.ones(weight.shape[0] // 128, weight.shape[1] // 128)
    return {name: weight.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}


def in_mxfp4(name, weight):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}
    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    return {f"{name}_blocks": blocks, f"{name}_scales": torch.full_like(blocks[..., 0], 120)}


def save(folder, config, quantization=None, pack=None):
    import safetensors.torch
    import transformers

    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    if quantization:
        file, packed = f"{folder}/model.safetensors", {}
        for name, weight in safetensors.torch.load(Path(file).read_bytes()).items():
            packed |= pack(name, weight)
        safetensors.torch.save_file(packed, file)
        config.quantization_config = quantization
        config.save_pretrained(folder)


def save_models():
    import transformers as hf

    save("llama", hf.LlamaConfig(**SIZES))
    for name, settings in BITSANDBYTES.items():
        quantizing = hf.BitsAndBytesConfig(**settings)
        causal("llama", quantization_config=quantizing, device_map="cpu").save_pretrained(name)
    save("fp8", hf.LlamaConfig(**SIZES), FP8, in_fp8)
    save("fp8-experts", hf.MixtralConfig(**SIZES, num_local_experts=2), FP8, in_fp8)
    save("mxfp4", hf.GptOssConfig(**SIZES, num_local_experts=4), MXFP4, in_mxfp4)


def describe(load):
    """In the allocator's blocks, since bitsandbytes stores a mean as text of any length."""
    placed = on_the_gpu(load)[1]
    return placed | {
        "allocations": [(event, -(-size // 512)) for event, size in placed["allocations"]]
    }


def refusal(run):
    with pytest.raises(InspectorError) as caught:
        run()
    return str(caught.value)


def gpt_oss_20b():
    """The bytes of its checkpoint, and the RAM that dequantizing it on the CPU adds."""
    import transformers

    from inspector.emulation.pretrained import quantized

    config = transformers.GptOssConfig(num_hidden_layers=24, num_local_experts=32, dtype="bfloat16")
    config.quantization_config = MXFP4
    config.save_pretrained("gpt-oss-20b")
    sizes, original, before = [], quantized.of_transformers, peak_ram()

    def measured(*arguments):
        tensors = original(*arguments)
        sizes.extend(each.nbytes for each in tensors.values())
        return tensors

    quantized.of_transformers = measured
    causal("gpt-oss-20b", "Mxfp4Config")
    return sum(sizes), peak_ram() - before


def play(folder):
    from transformers import PreTrainedModel

    def describe_all():
        return {name: describe(load) for name, load in LOADS.items()}

    def logits():
        with torch.no_grad():
            return causal("mxfp4", "Mxfp4Config")(torch.arange(4)[None]).logits.tolist()

    os.chdir(folder / "files")
    with own_loader(PreTrainedModel):
        seen = {"real": describe_all(), "real CPU": logits()}
    seen.update(files=describe_all(), CPU=logits())
    os.chdir(folder / "configs")
    seen["configs"] = describe_all()
    ids = torch.arange(4, device="cuda")[None]
    seen["refusals"] = {
        "Mxfp4Config": refusal(lambda: causal("mxfp4", device_map="cuda")),
        "FineGrainedFP8Config": refusal(lambda: causal("fp8", device_map="cuda")(ids)),
    }
    seen["gpt-oss-20b"] = gpt_oss_20b()
    (folder / "seen.json").write_text(json.dumps(seen))


@pytest.mark.slow
@pytest.mark.starts_emulation
def test_against_the_real_loader(tmp_path, monkeypatch, subtests):
    (tmp_path / "files").mkdir()
    monkeypatch.chdir(tmp_path / "files")
    save_models()
    shutil.copytree(".", tmp_path / "configs", ignore=shutil.ignore_patterns("*.safetensors"))
    seen = played(__file__, tmp_path, HF_HUB_CACHE=str(tmp_path / "cache"))

    for name in LOADS:
        assert seen["real"][name]["allocations"]
        for source in ("files", "configs"):
            with subtests.test(f"{name}, from {source}"):
                assert seen[source][name] == seen["real"][name]
    real = torch.tensor(seen["real CPU"])
    assert real.any()
    torch.testing.assert_close(torch.tensor(seen["CPU"]), real, rtol=0.02, atol=0.01)
    for config, text in seen["refusals"].items():
        assert f"pass quantization_config={config}(dequantize=True)" in text
    stored, added_ram = seen["gpt-oss-20b"]
    assert stored == GPT_OSS_20B_BYTES
    assert added_ram < 2**30  # of 39 GiB


STORED_BYTES = """
import json, pathlib, sys, transformers

folder, sizes = pathlib.Path(sys.argv[1]), {}
for method in ("gptq", "awq"):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / method, device_map="cuda")
    sizes[method] = sum(each.nbytes for each in model.model.layers[0].mlp.state_dict().values())
(folder / "seen.json").write_text(json.dumps(sizes))
"""


@pytest.mark.slow
@pytest.mark.starts_emulation
@pytest.mark.skipif(not all(map(find_spec, ["gptqmodel", "optimum"])), reason="needs gptqmodel")
def test_gptq_and_awq_have_their_formats_bytes(tmp_path):
    import transformers

    for method, backend in {"gptq": "triton", "awq": "gemm_triton"}.items():
        config = transformers.LlamaConfig(**SIZES | {"dtype": "float16"})
        settings = {"bits": 4, "group_size": 128, "backend": backend}
        config.quantization_config = {"quant_method": method, **settings}
        config.save_pretrained(tmp_path / method)
    (script := tmp_path / "load.py").write_text(STORED_BYTES)
    # Half a byte for each weight, and for each group of 128 a float16 scale and a 4-bit zero point.
    weights = 3 * 256 * 384
    packed, group_indices = weights // 2 + weights // 128 * 5 // 2, 4 * (256 + 256 + 384)
    assert played(script, tmp_path) == {"gptq": packed + group_indices, "awq": packed}


if __name__ == "__main__":
    play(Path(sys.argv[1]))

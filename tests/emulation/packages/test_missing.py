"""The note for a script that dies for lack of a package that needs a GPU."""

import sys
import types

import pytest

from inspector.emulation.packages.missing import missing_package_note


def not_found(module):
    return ModuleNotFoundError(f"No module named {module!r}", name=module)


@pytest.mark.parametrize(
    ("error", "package", "remedy"),
    [
        (not_found("xformers"), "xformers", "scaled_dot_product_attention"),
        (not_found("apex.optimizers"), "apex", "fused=True"),
        (not_found("amp_C"), "apex", "fused=True"),
        (not_found("transformer_engine"), "transformer_engine", "FP8"),
        (not_found("mamba_ssm"), "mamba_ssm", "Mamba"),
        (not_found("causal_conv1d_cuda"), "causal_conv1d", "plain path"),
        (not_found("vllm._C"), "vllm", "use_vllm=False"),
        (not_found("grouped_gemm"), "grouped_gemm", "grouped_mm"),
        (not_found("flash_attn_interface"), "FlashAttention 3", "flash_attention_2"),
        (not_found("flash_attn.cute"), "FlashAttention 4", "flash_attention_2"),
        (not_found("flash_attn.modules"), "a part of flash_attn", "SKIP_CUDA_BUILD"),
        (not_found("pointnet2_cuda"), "the compiled extension pointnet2_cuda", "plain torch"),
        (ImportError("libcudart.so.11.0: cannot open it"), "NVIDIA's libcudart.so", "build"),
        (ImportError("Please install flash-attn."), "flash_attn,", "INSPECTOR_FLASH_ATTN=1"),
        (ImportError("FlashAttention3 has been toggled on"), "FlashAttention 3", "stands in"),
        (ImportError("vLLM is not available"), "vllm", "use_vllm=False"),
        (AssertionError("flash_attn is not installed"), "flash_attn,", "INSPECTOR_FLASH_ATTN=1"),
        (ValueError("xformers is not available. Install it"), "xformers", "Switch it off"),
    ],
)
def test_the_note_names_the_package_and_a_remedy(error, package, remedy):
    note = missing_package_note(error)
    assert f"needs {package}" in note and remedy in note


@pytest.mark.parametrize(
    "error",
    [
        not_found("yaml"),
        not_found("flask"),
        not_found("my_project.apex"),
        ImportError("cannot import name 'f' from 'utils' (/home/me/vllm/utils.py)"),
        ImportError("cannot import name 'LLM2' from 'vllm' (/lib/vllm/__init__.py)", name="vllm"),
        RuntimeError("FlashAttention only supports Ampere GPUs or newer."),
        KeyError("vllm"),
    ],
)
def test_other_errors_get_none(error):
    assert missing_package_note(error) is None


def raised_in(module, error):
    try:
        exec("raise error", {"__name__": module, "error": error})
    except Exception as raised:
        return raised


@pytest.mark.parametrize(
    "error",
    [
        NameError("name 'TESpecProvider' is not defined"),
        NameError("name 'te_general_gemm' is not defined"),
        AssertionError("sequence parallel not supported by torch LayerNorm"),
        AssertionError("Context parallelism is only supported by TEDotProductAttention!"),
        ValueError("apply_rope_fusion is not available. Please install TE >= 1.4."),
        RuntimeError("To use gradient_accumulation_fusion you must install APEX with --cpp_ext"),
        not_found("scaled_masked_softmax_cuda"),
    ],
)
def test_megatron_is_told_all_its_flags_at_once(error):
    note = missing_package_note(raised_in("megatron.core.transformer", error))
    assert "Transformer Engine or Apex" in note and "--no-rope-fusion" in note


def test_megatrons_note_is_only_for_its_own_lack():
    indivisible = AssertionError("num_layers should be divisible by the pipeline's size")
    assert missing_package_note(raised_in("megatron.core.transformer", indivisible)) is None
    assert missing_package_note(raised_in("train", NameError("name 'TEXt' is not defined"))) is None


def test_a_package_that_has_loaded_is_not_blamed(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", types.ModuleType("deepspeed"))
    assert missing_package_note(ImportError("DeepSpeed needs you to install mpi4py")) is None


def test_an_import_is_found_behind_a_librarys_own_error():
    error = RuntimeError("Failed to import the model")
    error.__cause__ = not_found("mamba_ssm")
    assert "mamba_ssm" in missing_package_note(error)


def test_an_import_that_was_dealt_with_is_not_blamed():
    error = not_found("yaml")
    error.__context__ = not_found("apex")
    assert missing_package_note(error) is None

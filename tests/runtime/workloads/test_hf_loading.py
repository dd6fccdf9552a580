"""An `hf:` target is the model that `from_pretrained` would give."""

import json

import pytest
import torch
import transformers
from huggingface_hub.errors import GatedRepoError

from inspector import InspectorError
from inspector.jobs.job import Job
from inspector.runtime.workloads.workload import build

LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 32}
LLAMA |= {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
LLAMA |= {"num_hidden_layers": 1}


def dtypes(model):
    return {name: weight.dtype for name, weight in model.named_parameters()}


def built(folder, **fields):
    return build(Job(f"hf:{folder}", {"seq": 4}, **fields))[0].model


@pytest.mark.parametrize("key", ["dtype", "torch_dtype", None])
def test_the_dtype_of_the_configuration_or_else_of_the_weights(tmp_path, key):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA))
    model.to(torch.float16).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | ({key: "bfloat16"} if key else {})))
    expected = dtypes(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert dtypes(built(tmp_path)) == expected and torch.float32 not in expected.values()
    assert set(dtypes(built(tmp_path, dtype="float32")).values()) == {torch.float32}


def test_weights_that_the_class_keeps_in_float32(tmp_path):
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_heads": 2, "num_layers": 1}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=32, **sizes))
    model.to(torch.float16).save_pretrained(tmp_path)
    expected = dtypes(type(model).from_pretrained(tmp_path))
    assert dtypes(built(tmp_path)) == expected and len(set(expected.values())) == 2


def test_a_byte_order_mark_changes_nothing(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA), encoding="utf-8-sig")
    assert built(tmp_path).config.hidden_size == 16


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'{"model_type": "llama",\n}', "not valid JSON: .* line "),
        (json.dumps(LLAMA).encode("utf-16"), "it is not in UTF-8"),
    ],
)
def test_a_damaged_file_names_the_cause(tmp_path, content, words):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(InspectorError, match=words):
        built(tmp_path)


def test_a_gated_repository_names_the_login(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError("You are trying to access a gated repo.") from GatedRepoError.__new__(
            GatedRepoError
        )

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", refuse)
    with pytest.raises(InspectorError, match="`hf auth login`"):
        built("someone/gated")

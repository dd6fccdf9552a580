"""The printed `TrainingArguments`: only where they do something, and as transformers wants them."""

import logging
import warnings

import pytest
import transformers

from inspector.jobs.job import Job
from inspector.remedies.combination import Combination
from inspector.remedies.kinds import all_kinds
from inspector.remedies.kinds.fsdp import Fsdp
from inspector.remedies.kinds.micro_batches import MicroBatches
from inspector.remedies.remedy import GradientComparison, ModelStructure
from inspector.remedies.weighting import Tokens, Weighting

BASE = Job("hf:tiny", {"batch": 4})
SAME = dict.fromkeys(["splitting", "checkpointed", "chunk_loss", "chunk_tokens"])
BY_TOKENS = Weighting(tokens=Tokens(("labels",), -100, None))
STRUCTURE = ModelStructure(
    blocks=["h.0", "h.1"],
    head="lm_head",
    is_float32=True,
    comparison=GradientComparison(SAME, weighting=BY_TOKENS, suits_trainer=True),
    checkpointing_argument="activation_checkpointing",
)


def combination(kind, base=BASE, structure=STRUCTURE):
    return Combination(base, kind(base, structure).change(base), structure)


def test_arguments_that_would_only_restate_the_job_are_not_printed():
    assert {kind.__name__ for kind in all_kinds() if combination(kind).training_arguments()} == {
        *("Autocast", "Checkpointing", "EightBitOptimizer"),
        *("Fsdp", "FusedOptimizer", "MicroBatches"),
    }


@pytest.mark.slow
def test_transformers_takes_them_without_a_warning(tmp_path, caplog, monkeypatch):
    def made(**given):
        return transformers.TrainingArguments(tmp_path, use_cpu=True, report_to="none", **given)

    monkeypatch.setattr("os.environ", {})  # they set variables for accelerate
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    for text in filter(None, (combination(kind).training_arguments() for kind in all_kinds())):
        with warnings.catch_warnings(action="error"):
            arguments = eval(text, {"TrainingArguments": made})
        assert f"optim={arguments.optim.value!r}" in text
    assert "deprecated" not in caplog.text


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        ("adamw", "optim='adamw_torch')"),
        ("sgd-momentum", "optim='sgd', optim_args='momentum=0.9')"),
        ("adamw-paged-8bit", "optim='paged_adamw_8bit')"),
        ("nadam", "steps=4)  # and give Trainer your own `optimizers`"),
    ],
)
def test_the_optimizer_is_never_left_to_trainers_default(optimizer, expected):
    text = combination(MicroBatches, BASE.changed(optimizer=optimizer)).training_arguments()
    assert text.endswith(expected)


@pytest.mark.parametrize("kind", [MicroBatches, Fsdp])
def test_a_model_whose_loss_trainer_would_not_divide(kind):
    by_tokens, by_examples = (
        combination(
            kind, BASE, STRUCTURE._replace(comparison=GradientComparison(SAME, None, weighting))
        )
        for weighting in (BY_TOKENS, Weighting())
    )
    assert by_tokens.training_arguments() is None and "Trainer" in by_tokens.code()
    assert by_examples.training_arguments()
    assert "model.accepts_loss_kwargs = False" in by_examples.code()

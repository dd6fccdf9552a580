"""Which of transformers' model types `hf:` runs, at a small size.

The table is written after every row. `--resume` keeps the rows that ran, and names of model types
as arguments are run again.
"""

from __future__ import annotations

import argparse
import csv
import gc
import importlib
import inspect
import io
import json
import multiprocessing
import re
import resource
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from experiments.common import RESULTS, write_text
from inspector import InspectorError
from inspector.engines.inspect import inspect_step
from inspector.jobs.job import Job
from inspector.results.errors import describe
from inspector.runtime.workloads.workload import build
from inspector.runtime.workloads.zoo.hf.configuration import configured
from inspector.runtime.workloads.zoo.hf.small_configs import attempts, small_images

# The auto classes that are counted, after "AutoModelFor".
TASKS = {
    "text": "CausalLM MaskedLM SequenceClassification TokenClassification QuestionAnswering "
    "MultipleChoice",
    "sequence to sequence": "Seq2SeqLM",
    "images": "ImageClassification MaskedImageModeling DepthEstimation",
    "detection and segmentation": "ObjectDetection ZeroShotObjectDetection ImageSegmentation "
    "SemanticSegmentation InstanceSegmentation UniversalSegmentation",
    "audio": "AudioClassification CTC SpeechSeq2Seq AudioFrameClassification AudioXVector",
    "video": "VideoClassification",
    "images with text": "ImageTextToText ZeroShotImageClassification VisualQuestionAnswering "
    "DocumentQuestionAnswering",
}
TABLE = RESULTS / "model_types.csv"
COLUMNS = (
    "task model_type architecture status loss inputs parameter_bytes unused_bytes peak_bytes error "
    "torch transformers"
).split()
TOKENS, IMAGE_SIDE = 16, 128
SECONDS, MEMORY_BYTES, WEIGHT_BYTES = 120, 8 * 2**30, 2**30


def listed() -> list[tuple[str, str, str]]:
    """For each task and model type, the class of the first auto class that lists it."""
    found: dict[tuple[str, str], str] = {}
    for task, names in TASKS.items():
        for name in names.split():
            mapping = getattr(modeling_auto, f"AutoModelFor{name}")._model_mapping._model_mapping
            for kind, classes in mapping.items():
                found.setdefault((task, kind), classes if isinstance(classes, str) else classes[0])
    return [(*key, architecture) for key, architecture in found.items()]


def measure(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    torch.manual_seed(0)
    workload = Job(f"hf:{folder}", settings)
    step, where = build(workload)
    losses = []
    step.model.register_forward_hook(
        lambda *call: losses.append(getattr(call[2], "loss", None) is not None)
    )
    profile = inspect_step(step, where, "auto", False, False)
    profile.save(folder / "profile.json")
    notices = json.loads((folder / "profile.json").read_text()).get("notice_codes", [])
    return {
        "status": "estimate" if profile.unmeasured else "runs",
        "loss": "own" if all(losses) else "sum of outputs",
        "inputs": " ".join(step.kwargs),
        "parameter_bytes": sum(weight.nbytes for weight in step.model.parameters()),
        "unused_bytes": sum(
            n["fields"]["bytes"] for n in notices if n["code"] == "unused_parameters"
        ),
        "peak_bytes": profile.peak_bytes,
        "error": " ".join(profile.unmeasured[:1]),
    }


def save_small(source: Path, settings: dict[str, Any], folder: Path) -> int:
    """Writes the changed configuration, and returns the bytes of its weights."""
    config = configured(str(source), settings)
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    return sum(weight.nbytes for weight in model.parameters())


def try_sizes(architecture: str, folder: Path) -> dict[str, Any]:
    cls = getattr(transformers, architecture)
    try:
        config = cls.config_class()
        config.architectures = [architecture]
        config.save_pretrained(folder / "default")
    except Exception as error:
        return {"status": "no configuration", "error": describe(error)}
    has_text = {"input_ids", "decoder_input_ids"} & inspect.signature(cls.forward).parameters.keys()
    options = {"seq": TOKENS} if has_text else {}
    if cls.main_input_name == "pixel_values" and not has_text and not small_images(config, above=0):
        options["image_size"] = IMAGE_SIDE
    failures, tried = [], []
    for settings in attempts(config):
        if settings in tried:
            continue
        tried.append(settings)
        try:
            if save_small(folder / "default", settings, folder) > WEIGHT_BYTES:
                continue
        except Exception as error:
            failures.append({"status": "no configuration", "error": describe(error)})
            continue
        try:
            return measure(folder, options)
        except InspectorError as error:
            status = "needs a factory" if "def build():" in str(error) else "fails"
            failures.append({"status": status, "error": str(error)})
    failures.sort(key=lambda failure: failure["status"] == "no configuration")
    return failures[0] if failures else {"status": "no configuration", "error": "It stays large."}


def child(architecture: str, answer: Any) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    with tempfile.TemporaryDirectory() as folder:
        row = try_sizes(architecture, Path(folder))
        error = (
            row["error"]
            .partition(" Inspect file.py:build")[0]
            .partition(" To measure")[0]
            .replace(folder, "FOLDER")
        )
    answer.send(row | {"error": re.sub(r"(?<![\w.])/\S*/", "", error)[:400]})


def isolated(architecture: str) -> dict[str, Any]:
    """In a fork, which has the libraries loaded and takes what goes wrong with it."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=child, args=(architecture, sender))
    process.start()
    sender.close()
    try:
        if receiver.poll(SECONDS):
            return receiver.recv()
        return {"status": "fails", "error": f"It took over {SECONDS} seconds."}
    except EOFError:
        return {"status": "fails", "error": "Its process ended."}
    finally:
        process.kill()
        process.join()


def preload() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    for name in (
        "torch._dynamo",
        "scipy.optimize",
        "timm",
        "torchvision.transforms.v2",
        "transformers.models.llama.modeling_llama",
    ):
        importlib.import_module(name)
    gc.freeze()  # or each fork copies the pages that its collections visit


def write(rows: list[dict[str, Any]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_text(TABLE, text.getvalue())


def summarize(rows: list[dict[str, Any]]) -> None:
    for task in (*TASKS, "all"):
        own = [row for row in rows if task in (row["task"], "all")]
        kinds = {row["model_type"] for row in own}
        running = kinds - {row["model_type"] for row in own if row["status"] != "runs"}
        if kinds:
            print(f"{task}: {len(running)} of {len(kinds)} ({len(running) / len(kinds):.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("model_types", nargs="*")
    options = parser.parse_args()
    rows: dict[tuple[str, ...], dict[str, Any]] = {}
    if (options.resume or options.model_types) and TABLE.exists():
        with TABLE.open(encoding="utf-8", newline="") as file:
            rows = {tuple(row[name] for name in COLUMNS[:3]): row for row in csv.DictReader(file)}
    preload()
    keys, outcomes = listed(), {}
    versions = {"torch": str(torch.__version__), "transformers": transformers.__version__}
    for key in keys:
        _, kind, architecture = key
        has_run = rows.get(key, {}).get("status") == "runs"
        if kind in options.model_types or not (options.model_types or has_run):
            if architecture not in outcomes:
                outcomes[architecture] = isolated(architecture)
            print(architecture, outcomes[architecture]["status"], file=sys.stderr)
            rows[key] = dict(zip(COLUMNS, key, strict=False)) | outcomes[architecture] | versions
            write([rows[each] for each in keys if each in rows])
    summarize([rows[key] for key in keys if key in rows])


if __name__ == "__main__":
    main()

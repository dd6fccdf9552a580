"""The arguments that several commands share."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

import typer

from inspector.jobs.job import DEFAULT_IMBALANCE, Job
from inspector.jobs.layout import MAX_ACCUMULATE, SCHEDULES, find_schedule, parse_layout, sizes_in
from inspector.results.errors import InspectorError, listed
from inspector.results.files import check_page, check_writable
from inspector.results.ownership import check_replaceable
from inspector.runtime.meters import METERS

if TYPE_CHECKING:
    import torch

    from inspector.jobs.placement import Placement
    from inspector.runtime.workloads.step import Step

Target = Annotated[
    str,
    typer.Argument(
        metavar="TARGET",
        help="file.py:function or package.module:function, returning (model, args) or "
        "(model, args, kwargs); or hf:NAME, timm:NAME or torchvision:NAME, built with random "
        "weights.",
    ),
]
Gpu = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Measure on an emulated GPU. `inspector gpus` lists them."),
]
GpuMemory = Annotated[
    str | None, typer.Option(metavar="SIZE", help="The emulated GPU's memory, in place of its own.")
]
Writable = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATH|URL", help="Let a trial run change this file, folder or host. Repeatable."
    ),
]
Meter = Annotated[str, typer.Option(metavar="M", help=f"{listed(METERS, 'or')}.")]
Timing = Annotated[bool, typer.Option(help="Time each node.")]
Meta = Annotated[
    bool, typer.Option("--meta", help="Build no real weights, for a model that does not fit.")
]
Total = Annotated[
    bool, typer.Option("--total", help="Count weights and inputs against the budget too.")
]
BudgetOptimizer = Annotated[
    str | None,
    typer.Option("--optimizer", metavar="NAME", help="Also count an optimizer, such as adamw."),
]
Ranks = Annotated[
    int | None, typer.Option(metavar="N", help="Play one rank of N, in this one process.")
]
Rank = Annotated[int | None, typer.Option(metavar="R", help="The rank to play. Default: 0.")]


def _checked_imbalance(factor: float) -> float:
    if not 1 <= factor < math.inf:
        raise InspectorError(
            f"The busiest rank cannot get {factor:g} times its even share. Give --imbalance a "
            "number from 1, such as 1.5."
        )
    return factor


Imbalance = Annotated[
    float,
    typer.Option(
        metavar="FACTOR",
        help="With experts across ranks, the busiest gets so many times its share of the tokens.",
        callback=_checked_imbalance,
    ),
]
Json = Annotated[
    bool, typer.Option("--json", help="Print the result as JSON, and all else to stderr.")
]
Html = Annotated[Path | None, typer.Option(metavar="FILE.html", help="Also write the report.")]

_WORDS = {"true": True, "false": False, "none": None, "null": None}


@dataclasses.dataclass
class TargetOptions:
    """The flags of every command that builds a target. A subclass can give one another help."""

    batch: Annotated[int | None, typer.Option(min=1, metavar="N", help="Batch size.")] = None
    seq: Annotated[int | None, typer.Option(min=1, metavar="N", help="Sequence length.")] = None
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="A keyword of the factory, or a field of the configuration. Repeatable.",
        ),
    ] = None
    dtype: Annotated[
        str | None, typer.Option(metavar="T", help="Convert weights and inputs, e.g. to bfloat16.")
    ] = None
    autocast: Annotated[
        str | None, typer.Option(metavar="T", help="Run forward under autocast to this dtype.")
    ] = None
    device: Annotated[
        str | None, typer.Option(metavar="D", help="cpu, cuda or cuda:N. Default: the model's.")
    ] = None
    compile: Annotated[
        bool, typer.Option("--compile", help="Compile the model with torch.compile.")
    ] = False
    lora: Annotated[
        int | None, typer.Option(min=1, metavar="RANK", help="Train an hf: model with LoRA.")
    ] = None
    quantize: Annotated[
        str | None, typer.Option(metavar="nf4|int8", help="Quantize an hf: model's linear layers.")
    ] = None
    gpu: Gpu = None
    gpu_memory: GpuMemory = None
    writable: Writable = None

    def __post_init__(self) -> None:
        self.keywords = parse_settings(self.settings, "--set")
        self._function: Callable[..., Any] | None = None
        self.quantize = self.quantize and self.quantize.strip().lower()
        for name in ("batch", "seq", "lora", "quantize"):
            value = getattr(self, name)
            if value is not None and self.keywords.setdefault(name, value) != value:
                raise InspectorError(
                    f"--{name} and --set {name}=... disagree. Give only one of them."
                )

    def refuse_compile(self, reason: str) -> None:
        if self.compile:
            raise InspectorError(
                f"{reason} Leave --compile out, or measure the compiled model with `inspector run`."
            )

    def job(self, target: str = "", **fields: Any) -> Job:
        """The job that these flags and a command's own `fields` describe."""
        check_gpu(self.gpu, self.gpu_memory, self.device)
        return Job(
            target,
            self.keywords,
            self.dtype,
            self.autocast,
            self.compile,
            device="cuda" if self.gpu else self.device,
            gpu=self.gpu,
            gpu_memory=self.gpu_memory,
            writable=tuple(self.writable or ()),
        ).changed(**fields)

    def start_emulation(self) -> None:
        """Give this process the GPU of --gpu. Call it before torch is imported."""
        from inspector.jobs.process import prepare_process

        prepare_process(self.job())

    def build(
        self, target: str, meta: bool = False, keywords: Mapping[str, Any] | None = None
    ) -> tuple[Step, torch.device | None]:
        from inspector.runtime.workloads.workload import build, load_factory

        self._function = self._function or load_factory(target)  # `scale` builds many times
        job = self.job(target, meta=meta, keywords=self.keywords if keywords is None else keywords)
        return build(job, self._function)


@dataclasses.dataclass
class TrainingOptions(TargetOptions):
    """The further flags of the commands that run whole training steps."""

    optimizer: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="A class of torch.optim, such as sgd or adafactor; adamw-fused, adamw-8bit, "
            "adamw-paged; Trainer's name for one; or none.",
        ),
    ] = "adamw"
    optimizer_set: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE",
            help="A keyword of the optimizer, such as foreach=true. Repeatable.",
        ),
    ] = None
    accumulate: Annotated[
        int,
        typer.Option(min=1, max=MAX_ACCUMULATE, metavar="N", help="Micro-batches in each step."),
    ] = 1
    ranks: Ranks = None
    shard: Annotated[
        str | None,
        typer.Option(
            metavar="LAYOUT",
            help="Spread the model: ddp, fsdp, tp, pp, cp or ep, or a mesh such as fsdp=4,tp=2.",
        ),
    ] = None
    schedule: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"A pipeline's: {listed(SCHEDULES, 'or')}."),
    ] = None
    shard_set: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE",
            help="An option of the wrapping, such as param_dtype=bfloat16. Repeatable.",
        ),
    ] = None
    imbalance: Imbalance = DEFAULT_IMBALANCE

    def training_job(self, target: str, played: Placement | None, has_launcher: bool) -> Job:
        from inspector.results.optimizers import find_optimizer

        if self.shard_set and self.shard is None:
            raise InspectorError("--shard-set needs --shard, as in --shard fsdp.")
        if self.schedule and self.shard is None:
            raise InspectorError("--schedule needs a pipeline, as in --shard pp=4.")
        if self.shard is not None and not (played or has_launcher):
            raise InspectorError("--shard needs a number of ranks, as in --ranks 8.")
        shard = self.shard and self.shard.strip().lower()
        if played and shard and shard != "auto":
            parse_layout(shard, played.ranks)
            shard = keys[0] if len(keys := [*sizes_in(shard)]) == 1 else shard
        keywords = parse_settings(self.optimizer_set, "--optimizer-set")
        return self.job(
            target,
            optimizer=find_optimizer(self.optimizer, keywords).name,
            optimizer_keywords=keywords,
            accumulate=self.accumulate,
            ranks=played and played.ranks,
            rank=played and played.rank,
            shard=shard,
            schedule=self.schedule and find_schedule(self.schedule),
            shard_keywords=parse_settings(self.shard_set, "--shard-set"),
            imbalance=self.imbalance,
        )


def with_target_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of the parameter `flags`, a `TargetOptions`, in its place."""
    own = inspect.signature(command, eval_str=True).parameters
    group = own["flags"].annotation
    fields = {
        name: own["flags"].replace(name=name, annotation=hint, default=getattr(group, name))
        for name, hint in get_type_hints(group, include_extras=True).items()
    }

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        command(flags=group(**{name: values.pop(name) for name in fields}), **values)

    parameters = [
        each.replace(kind=each.KEYWORD_ONLY)
        for name, parameter in own.items()
        for each in (fields.values() if name == "flags" else [parameter])
    ]
    vars(expanded)["__signature__"] = inspect.Signature(parameters)
    return expanded


def parse_settings(settings: list[str] | None, flag: str) -> dict[str, Any]:
    options = {}
    for setting in settings or ():
        key, equals, text = (part.strip() for part in setting.partition("="))
        if not key or not equals:
            raise InspectorError(f"Cannot read {flag} {setting!r}. Write {flag} KEY=VALUE.")
        try:
            options[key] = (
                _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
            )
        except (ValueError, SyntaxError):
            options[key] = text
    return options


def check_gpu(gpu: str | None, memory: str | None, device: str | None) -> None:
    if gpu is None and memory is not None:
        raise InspectorError("--gpu-memory is an emulated GPU's. Name one, as in --gpu h100.")
    if gpu is not None and device not in (None, "cuda", "cuda:0"):
        raise InspectorError(f"--gpu measures on cuda:0, not on {device}. Leave --device out.")


def command_job(
    words: Sequence[str],
    gpu: str | None,
    gpu_memory: str | None,
    gpu_count: int | None,
    ranks: int | None,
    rank: int | None,
    writable: list[str] | None,
) -> Job:
    check_gpu(gpu, gpu_memory, None)
    if gpu is None and gpu_count is not None:
        raise InspectorError("--gpu-count is of emulated GPUs. Name one, as in --gpu h100.")
    job = Job(command=tuple(words), ranks=ranks, rank=rank, writable=tuple(writable or ()))
    return job.changed(gpu=gpu, gpu_memory=gpu_memory, gpu_count=gpu_count)


def out_folder(help: str) -> Any:
    return typer.Option(metavar="DIR", help=help, callback=_checked_folder)


def _checked_folder(out: Path | None) -> Path | None:
    if out is not None and out.exists() and not out.is_dir():
        raise InspectorError(f"--out needs a folder, but {out} is a file. Choose another path.")
    return out


def check_report(path: Path | None) -> None:
    check_page(path)
    check_replaceable([path])


def check_outputs(out: Path | None, names: str, html: Path | None) -> None:
    """Refuse outputs that cannot be written, before long work. `names` are the files in `out`."""
    check_report(html)
    check_replaceable(out and out / name for name in names.split())
    for folder in filter(None, [out, html and html.parent]):
        check_writable(folder)

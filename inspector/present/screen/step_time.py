"""How long a step and the whole job take, in a few lines."""

from __future__ import annotations

from inspector.results.errors import listed
from inspector.results.fit_schema import FitDocument
from inspector.results.gpu_rows import job_seconds_at
from inspector.results.names import plural
from inspector.results.run import Run
from inspector.results.schema import RunDocument, StepTime

_NOT_COUNTED = "Loading data, evaluation, rollouts and saving are not counted."
_ROUGH_PERCENT = 75
_UNITS = (("days", 86_400, 2), ("h", 3600, 2), ("min", 60, 2), ("s", 1, 1))  # each from so many


def duration_text(seconds: float) -> str:
    """To three digits, which is more than an estimate has."""
    units = (each[:2] for each in _UNITS if seconds >= each[1] * each[2])
    unit, scale = next(units, ("ms", 1e-3))
    return f"{float(f'{seconds / scale:.3g}'):,.10g} {unit}"


def run_time_text(run: RunDocument) -> str:
    steps = run["script"].get("planned_steps") if "script" in run else None
    return _time_text("A step", run.get("step_time"), steps, Run(run).job_seconds)


def fit_time_text(fit: FitDocument) -> str:
    subject = "Generating" if fit["job"] and fit["job"]["generate"] else "A step"
    if fit["fits"] is False:
        subject = f"With enough memory, {subject.lower()}"
    return _time_text(subject, fit["step_time"], fit["planned_steps"], fit["job_seconds"])


def remedy_time_text(fit: FitDocument) -> str:
    """The time with the recommended remedy, for a job that has none of its own."""
    if fit["step_seconds"] or not fit["remedies"]:
        return ""
    if not (seconds := fit["remedies"][0]["step_seconds"]):
        return ""
    job = _job_text(fit["planned_steps"], job_seconds_at(fit, seconds))
    return f"With it, a step's examples take about {duration_text(seconds)}{job}. {_NOT_COUNTED}"


def counted_text(step_seconds: float | None, steps: int | None, job_seconds: float | None) -> str:
    """What the job's time has besides its steps, and what it lacks."""
    share = 1 - step_seconds * steps / job_seconds if step_seconds and steps and job_seconds else 0
    if share < 0.005:
        return _NOT_COUNTED
    return (
        f"Evaluation or rollouts between the steps are {share:.0%} of the job's time. Loading data "
        "and saving are not counted."
    )


def precision_text(precision: str | None) -> str:
    if precision == "bfloat16":
        return "This GPU has no tensor cores for bfloat16. Float16 would be quicker."
    slow = f"It multiplies in {precision}, without tensor cores. Autocast would be quicker."
    return slow if precision == "float32" else ""


def _time_text(subject: str, time: StepTime | None, steps: int | None, job: float | None) -> str:
    if not time:
        return ""
    seconds, lenders = time["seconds"], time["borrowed_from"]
    bubble = time.get("bubble_seconds", 0)
    parts = {
        "computation": time["computation_seconds"],
        "memory traffic": time["memory_seconds"],
        "waiting for the host": time["host_seconds"],
        "communication and copies": time["communication_seconds"] - bubble,
        "waiting for other stages": bubble,
    }
    shares = (
        f"{percent}% {name}"
        for name, part in sorted(parts.items(), key=lambda pair: -pair[1])
        if (percent := round(100 * part / seconds))
    )
    within = f"Nine in ten real runs are within {time['error_percent']:.0f}%."
    if time["error_percent"] > _ROUGH_PERCENT:
        within = "This is rough: the timed steps differ much, or the links or the host are unknown."
    lines = [
        f"{subject} takes about {duration_text(seconds)}{_job_text(steps, job)}. {within}",
        f"That is {listed(shares, 'and')}. {counted_text(seconds, steps, job)}",
        precision_text(time["slow_precision"]),
    ]
    if lenders:
        lines.append(
            f"Some rates were not measured on this GPU. It borrows from {listed(lenders, 'and')}, "
            "so the error may be larger."
        )
    return "\n".join(filter(None, lines))


def _job_text(steps: int | None, seconds: float | None) -> str:
    if not (steps and seconds) or steps == 1:
        return ""
    return f", and the job's {plural(steps, 'step')} {duration_text(seconds)}"

"""`snug compare` plans the memory of several models on several machines, and puts the results side by side."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from snugllm.checkpoint.source import find_model, quantisations_of
from snugllm.cli.report import format_rate, wrapped
from snugllm.engine.startup.forecast import Forecast
from snugllm.engine.startup.inspection import open_checkpoint
from snugllm.planner.deployment import Deployment
from snugllm.planner.expected import speed_to_json
from snugllm.spec.errors import BadInputError
from snugllm.spec.formats import PLAIN
from snugllm.spec.machine import Machine
from snugllm.spec.options import Options
from snugllm.system.console import progress_bar

_HEADINGS = ("Model", "Machine", "Weights", "Context", "Decode", "Prefill", "Decode is bound by")
_NUMBERS = range(3, 6)  # the columns that are aligned to the right


@dataclass(frozen=True)
class Row:
    model: str
    machine: Machine
    forecast: Forecast | None  # unless the model was refused
    problems: Sequence[str]

    def to_json(self) -> dict[str, Any]:
        plan = self.forecast.plan if self.forecast else None
        fitting = plan if plan and plan.fits else None
        return {
            "model": self.model,
            "gpu": self.machine.gpu.name if self.machine.gpu else None,
            "weight_formats": list(plan.weight_formats) if plan else [],
            "fits": fitting is not None,
            "kernels_checked": False,
            "max_model_len": fitting.limits.max_model_len if fitting else None,
            "gpu_experts": fitting.gpu_experts if fitting else None,
            **speed_to_json(self.forecast.speed if self.forecast else None),
            "problems": list(self.problems),
        }


def compare(names: Sequence[str], machines: Sequence[Machine], options: Options) -> list[Row]:
    """A name that is no model ends the command. A model that Snug refuses gets its rows, with the reason."""
    if options.speculation:
        raise BadInputError("`snug compare` plans no drafter. Leave out --speculative-config, or use `snug plan`.")
    names = [each for name in names for each in quantisations_of(name, options.revision)]
    rows: list[Row] = []
    with progress_bar("Planning", len(names)) as advance:
        for name in names:
            rows += _rows_of(name, machines, options)
            advance(1)
    return rows


def _rows_of(name: str, machines: Sequence[Machine], options: Options) -> list[Row]:
    try:
        model = open_checkpoint(find_model(name, options.revision), options).describe()
    except BadInputError as error:
        return [Row(name, machine, None, [str(error)]) for machine in machines]
    return [_row(name, Deployment(model, machine, options)) for machine in machines]


def _row(name: str, deployment: Deployment) -> Row:
    try:
        forecast = Forecast.of_memory(name, deployment)
    except BadInputError as error:
        return Row(name, deployment.machine, None, [str(error)])
    return Row(name, deployment.machine, forecast, forecast.plan.reasons)


def comparison_table(rows: Sequence[Row]) -> str:
    cells = [_HEADINGS, *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for line in cells:
        aligned = (f"{cell:{'>' if at in _NUMBERS else '<'}{widths[at]}}" for at, cell in enumerate(line))
        lines.append("  ".join(aligned).rstrip())
    return "\n".join([*lines, "", *(wrapped(note, hanging="  ") for note in _notes(rows))])


def _cells(row: Row) -> tuple[str, ...]:
    start = (row.model, _machine_name(row))
    if row.forecast is None:
        return (*start, "", "", "", "", "(refused)")
    _, plan, speed = row.forecast
    formats = [name.removeprefix("GGUF ") for name in plan.weight_formats if name != PLAIN.name]
    weights = ", ".join(formats) or plan.model.dtype
    if not plan.fits:
        return (*start, weights, "", "", "", "(does not fit)")
    context = f"{plan.limits.max_model_len:,}"
    if speed is None:
        return (*start, weights, context, "", "", "(unknown)")
    prefill = format_rate(speed.prefill.tokens) if speed.prefill else ""
    return (*start, weights, context, format_rate(speed.decode.tokens), prefill, speed.decode.bound)


def _machine_name(row: Row) -> str:
    return row.machine.gpu.name if row.machine.gpu else "CPU"


def _notes(rows: Sequence[Row]) -> Iterator[str]:
    yield (
        "Speeds are the expected tokens a second for one user. Only memory is checked: `snug plan` also checks the "
        "kernels and the files."
    )
    machines = defaultdict(list)
    for row in rows:
        if row.problems:
            machines[row.model, " ".join(row.problems)].append(_machine_name(row))
    for (model, problems), names in machines.items():
        yield f"- {model} on {', '.join(names)}: {problems}"

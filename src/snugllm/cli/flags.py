"""Turning the fields of `Options` and `SamplingParams` into a command's flags."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from typing import Annotated, Any

import typer

from snugllm.spec.options import SIZES, Options, flag
from snugllm.spec.sampling import SamplingParams

# A command's parameter: the class whose fields it gathers, and what builds it.
_GROUPS: dict[str, tuple[Any, Callable[..., Any]]] = {
    "params": (SamplingParams, SamplingParams),
    "options": (Options, Options.parse),
}

# Fields that are typed on the command line otherwise than in Python, and what the help calls their values.
_AS_TYPED: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(SIZES, (str | None, "SIZE")),
    "hf_overrides": (str | None, "JSON"),
    "stop": (list[str] | None, "TEXT"),
}


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the parameters `params` and `options` by a flag for each field that has help."""
    own = inspect.signature(command).parameters
    groups = {name: [f for f in fields(kind) if f.metadata] for name, (kind, _) in _GROUPS.items() if name in own}

    @functools.wraps(command)
    def gathered(**values: Any) -> None:
        for name, members in groups.items():
            values[name] = _GROUPS[name][1](**{member.name: values.pop(member.name) for member in members})
        command(**values)

    parameters = [parameter for name, parameter in own.items() if name not in groups]
    parameters += [_parameter(member) for members in groups.values() for member in members]
    gathered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathered


def _parameter(member: Field[Any]) -> inspect.Parameter:
    kind, metavar = _AS_TYPED.get(member.name, (member.type, None))
    option = typer.Option(flag(member.name), help=member.metadata["help"], metavar=metavar)
    return inspect.Parameter(
        member.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=member.default,
        annotation=Annotated[kind, option],
    )

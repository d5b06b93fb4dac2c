"""Turning the fields of `Options` and `SamplingParams` into a command's flags, and flags into its arguments."""

import functools
import inspect
import logging
from collections.abc import Callable
from dataclasses import Field, fields
from typing import Annotated, Any

import typer

from snugllm.cli.foreign.translate import Translation
from snugllm.spec.errors import BadInputError
from snugllm.spec.options import LISTS, SIZES, Options, flag
from snugllm.spec.sampling import SamplingParams
from snugllm.spec.syntaxes import reasoning_syntax, tool_syntax

logger = logging.getLogger(__name__)

# A command's parameter: the class whose fields it gathers, and what builds it.
_GROUPS: dict[str, tuple[Any, Callable[..., Any]]] = {
    "params": (SamplingParams, SamplingParams),
    "options": (Options, Options.parse),
}

# Fields that are typed on the command line otherwise than in Python, and what the help calls their values.
_AS_TYPED: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(SIZES, (str | None, "SIZE")),
    **dict.fromkeys(LISTS, (list[str] | None, "LIST")),
    "hf_overrides": (str | None, "JSON"),
    "stop": (list[str] | None, "TEXT"),
}
_ALIASES = {"tensor_parallel_size": ["--tp"]}

_FROM_COMMAND = typer.Option(
    metavar="TEXT", help="Take options from an SGLang, vLLM or KTransformers launch line. Snug's own flags win."
)


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the parameters `params` and `options` by a flag for each field that has help, and add --from-command.

    A command with a parameter `warnings` gets those about the launch line. For the others, they are printed.
    """
    own = inspect.signature(command).parameters
    groups = {name: [f for f in fields(kind) if f.metadata] for name, (kind, _) in _GROUPS.items() if name in own}

    @functools.wraps(command)
    def gathered(context: typer.Context, from_command: str | None, **values: Any) -> None:
        warnings: list[str] = []
        if from_command is not None:
            given = {name: value for name, value in values.items() if _was_typed(context, name)}
            line = Translation(from_command, given, serving="port" in own)
            values, warnings = values | line.values, line.warnings
        if values["model"] is None:
            raise BadInputError("Name a MODEL, or give --from-command a launch line that names one.")
        if "warnings" in own:
            values["warnings"] = warnings
        else:
            for warning in warnings:
                logger.warning(warning)
        for name, members in groups.items():
            values[name] = _GROUPS[name][1](**{member.name: values.pop(member.name) for member in members})
        tool_syntax(values["options"].tool_call_parser)
        reasoning_syntax(values["options"].reasoning_parser)
        command(**values)

    parameters = [_keyword("context", typer.Context), _keyword("model", own["model"].annotation, None)]
    parameters += [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for name, parameter in own.items()
        if name not in (*groups, "model", "warnings")
    ]
    parameters.append(_keyword("from_command", Annotated[str | None, _FROM_COMMAND], None))
    parameters += [_parameter(member) for members in groups.values() for member in members]
    gathered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathered


def _parameter(member: Field[Any]) -> inspect.Parameter:
    kind, metavar = _AS_TYPED.get(member.name, (member.type, None))
    own = flag(member.name)
    if member.default is True:
        own += "/" + flag(f"no_{member.name}")
    names = (own, *_ALIASES.get(member.name, ()))
    option = typer.Option(*names, help=member.metadata["help"], metavar=metavar)
    return _keyword(member.name, Annotated[kind, option], member.default)


def _keyword(name: str, annotation: Any, default: Any = inspect.Parameter.empty) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _was_typed(context: typer.Context, name: str) -> bool:
    """The value cannot tell, since a flag may be given at its default."""
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"

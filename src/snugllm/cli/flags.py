"""The fields of the options and of `SamplingParams` become a command's flags, and the flags its arguments."""

import functools
import inspect
import logging
from collections.abc import Callable, Sequence
from dataclasses import Field, fields
from typing import Annotated, Any

import typer

from snugllm.cli.command_line import FOREIGN
from snugllm.compat.adoption import adopt
from snugllm.compat.line import read_line
from snugllm.compat.translate import Translation
from snugllm.spec.errors import BadInputError
from snugllm.spec.options import ALIASES, BANDWIDTHS, COUNTS, JSON_OBJECTS, SIZES, convert, flag
from snugllm.spec.sampling import SamplingParams
from snugllm.spec.server_options import FLAGS, ServerOptions
from snugllm.text.dialects.syntaxes import require_known_parsers

logger = logging.getLogger(__name__)

_SAMPLING_FLAGS = [each for each in fields(SamplingParams) if each.metadata]

# These fields are typed on the command line otherwise than in Python. Each has a type, and a name for the help.
_AS_TYPED: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(SIZES, (str | None, "SIZE")),
    **dict.fromkeys(COUNTS, (str | None, "TOKENS")),
    **dict.fromkeys(BANDWIDTHS, (float | None, "GB/S")),
    "served_model_name": (list[str] | None, "NAME..."),
    "prefill_peers": (list[str] | None, "LIST"),
    "allowed_origins": (list[str] | None, "LIST"),
    "allowed_hosts": (list[str] | None, "LIST"),
    **dict.fromkeys(JSON_OBJECTS, (str | None, "JSON")),
    "stop": (list[str] | None, "TEXT"),
}

_CONFIG = typer.Option(metavar="FILE", help="Take options from a YAML file, keyed by flag. Flags that you type win.")
_FROM_COMMAND = typer.Option(
    metavar="TEXT_OR_FILE",
    help="Take options from another engine's launch line, script or Compose file. Snug's own flags win.",
)


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the parameters `params` and `options` by a flag for each of their fields.

    `options` may be `ServerOptions`, or `Options` to get only the engine's. A command that has one `model` also gets
    --from-command. If it has a parameter `warnings`, it gets those about other engines' flags. Otherwise they are
    printed. The command's class must be `FlexibleCommand`.
    """
    own = inspect.signature(command).parameters

    @functools.wraps(command)
    def gathered(context: typer.Context, from_command: str | None = None, **values: Any) -> None:
        from snugllm.checkpoint.downloads import downloading_to

        del values["config"]  # Its options have joined the flags.
        values |= convert({name: values[name] for name in COUNTS}, types=dict.fromkeys(COUNTS, int | None))
        given = {name: value for name, value in values.items() if _was_typed(context, name)}
        adopted = adopt(context.meta[FOREIGN], given, serving="port" in own)
        if "model" in adopted.values and "model" not in own:
            raise BadInputError("Name each MODEL without a flag.")
        values |= adopted.values
        warnings = adopted.warnings
        if from_command is not None:
            line = Translation(read_line(from_command), given | adopted.values, serving="port" in own)
            values |= line.values
            warnings += line.warnings
        if "model" in own and values["model"] is None:
            raise BadInputError("Name a MODEL before the flags, or give a --config or a --from-command that names one.")
        if "warnings" in own:
            values["warnings"] = warnings
        else:
            for warning in warnings:
                logger.warning(warning)
        if "params" in own:
            values["params"] = SamplingParams(**_take(values, _SAMPLING_FLAGS), seed=values["seed"])
        options = ServerOptions.parse(**_take(values, FLAGS))
        require_known_parsers(options.engine)
        values["options"] = options if own["options"].annotation is ServerOptions else options.engine
        with downloading_to(options.engine.download_dir):
            command(**values)

    parameters = [_keyword("context", typer.Context)]
    if "model" in own:
        parameters.append(_keyword("model", own["model"].annotation, default=None))
    for name, parameter in own.items():
        if name not in ("model", "options", "params", "warnings"):
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))
    parameters.append(_keyword("config", Annotated[str | None, _CONFIG], default=None))
    if "model" in own:
        parameters.append(_keyword("from_command", Annotated[str | None, _FROM_COMMAND], default=None))
    if "params" in own:
        parameters += [_parameter(member) for member in _SAMPLING_FLAGS]
    parameters += [_parameter(member) for member in FLAGS]
    gathered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathered


def _take(values: dict[str, Any], members: Sequence[Field[Any]]) -> dict[str, Any]:
    """Remove the members' values, and return them."""
    return {member.name: values.pop(member.name) for member in members}


def _parameter(member: Field[Any]) -> inspect.Parameter:
    kind, metavar = _AS_TYPED.get(member.name, (member.type, None))
    name = flag(member.name)
    if member.default is True:
        name += "/" + flag(f"no_{member.name}")
    aliases = ALIASES.get(member.name, ())
    option = typer.Option(name, *aliases, help=member.metadata["help"], metavar=metavar)
    return _keyword(member.name, Annotated[kind, option], default=member.default)


def _keyword(name: str, annotation: Any, default: Any = inspect.Parameter.empty) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _was_typed(context: typer.Context, name: str) -> bool:
    """Say whether a flag was given. Its value cannot tell, since it may be given at its default."""
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"

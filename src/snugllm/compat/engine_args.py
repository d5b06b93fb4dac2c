"""vLLM's scripts take the engine's arguments from their own command lines through `EngineArgs`."""

from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import fields
from typing import Any, Self, get_args

from snugllm.spec.options import ALIASES, COUNTS, SIZES, Options, flag


class EngineArgs(Namespace):
    """These are the keyword arguments of `LLM`, which checks them."""

    @staticmethod
    def add_cli_args(parser: ArgumentParser) -> ArgumentParser:
        """Add `--model` and the engine's options. One that is not given is None."""
        group = parser.add_argument_group("Engine")
        group.add_argument("--model", help="A Hugging Face id, a folder, a GGUF file or OWNER/REPO:QUANT.")
        group.add_argument("--enforce-eager", action=BooleanOptionalAction, help=SUPPRESS)
        for option in fields(Options):
            names = [flag(option.name), *ALIASES.get(option.name, ())]
            group.add_argument(*names, help=option.metadata["help"], **_reading(option.name, option.type))
        return parser

    @classmethod
    def from_cli_args(cls, args: Namespace) -> Self:
        """Take those of a script's arguments that `add_cli_args` has added."""
        names = vars(cls.add_cli_args(ArgumentParser()).parse_args([]))
        return cls(**{name: getattr(args, name, None) for name in names})


def _reading(name: str, kind: Any) -> dict[str, Any]:
    """Tell argparse how to read an option. Text that may have a unit is left for `Options`."""
    if kind is bool:
        return {"action": BooleanOptionalAction}
    for number in (int, float):
        if number in (kind, *get_args(kind)) and name not in (*SIZES, *COUNTS):
            return {"type": number}
    return {}

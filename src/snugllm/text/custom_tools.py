"""A custom tool takes free text. Models know only functions, so they see one whose single argument is that text."""

from collections.abc import Mapping
from typing import Any

from snugllm.spec.errors import BadInputError

_KEY = "input"


def as_function(custom: Mapping[str, Any]) -> dict[str, Any]:
    """Return the function that stands for a custom tool. Its grammar is shown to the model, and not enforced."""
    description = str(custom.get("description") or "")
    grammar = _grammar_note(custom.get("format") or {"type": "text"})
    return {
        "name": custom.get("name"),
        "description": "\n\n".join(filter(None, [description, grammar])),
        "parameters": {"type": "object", "properties": {_KEY: {"type": "string"}}, "required": [_KEY]},
    }


def as_arguments(text: str) -> dict[str, str]:
    return {_KEY: text}


def input_of(arguments: Mapping[str, Any]) -> str | None:
    """Return the text in a call's arguments, if they hold one. A model may have given it another key."""
    texts = [arguments[_KEY]] if _KEY in arguments else list(arguments.values())
    return texts[0] if len(texts) == 1 and isinstance(texts[0], str) else None


def _grammar_note(wanted: Any) -> str:
    match wanted:
        case {"type": "text"}:
            return ""
        case {"type": "grammar", "grammar": {"syntax": str(syntax), "definition": str(definition)}}:
            return f"The argument {_KEY} must follow this {syntax} grammar:\n{definition}"
    raise BadInputError(
        f"A custom tool's format must be text, or a grammar with a syntax and a definition, not {wanted!r:.80}."
    )

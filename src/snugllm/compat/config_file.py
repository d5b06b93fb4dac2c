"""A file of options is YAML, keyed by flag, as in vLLM."""

import io
from pathlib import Path
from typing import Any

import yaml

from snugllm.compat.arguments import Argument, is_unset
from snugllm.spec.errors import BadInputError, as_bad_input
from snugllm.spec.sizes import KIB, format_size

_LARGEST = 128 * KIB
_MOST_ALIASES = 12  # Aliases of aliases multiply a value's size.
_TAG = "tag:yaml.org,2002:"


def read_config_file(path: Path) -> dict[str, Any]:
    """Return the values of the file's entries that ask for something, by their keys.

    A value is a boolean, a mapping, a list, or else text, as it would be on a command line.
    """
    with as_bad_input(f"Cannot read --config {path}", OSError), path.expanduser().open("rb") as file:
        content = file.read(_LARGEST + 1)
    if len(content) > _LARGEST:
        raise BadInputError(f"{path} is over {format_size(_LARGEST)}, which is too large for a file of options.")
    advice = "Save it as UTF-8, with ordinary spaces before its keys and after their colons. The parser says"
    try:
        with as_bad_input(f"{path} is not YAML. {advice}", yaml.YAMLError, ValueError):
            return _options(content, path)
    except RecursionError:
        raise BadInputError(f"{path} is nested too deeply for a file of options.") from None


def _asks_for_something(key: str, value: Any) -> bool:
    """Tell whether an entry stands for a flag. An empty one does not, and nor does `no-enable-lora: false`."""
    return not is_unset(value) and not (value is False and Argument(key).is_negated)


def _options(content: bytes, path: Path) -> dict[str, Any]:
    aliases = sum(isinstance(event, yaml.AliasEvent) for event in yaml.parse(_stream(content, path), yaml.SafeLoader))
    if aliases > _MOST_ALIASES:
        raise BadInputError(f"{path} may have {_MOST_ALIASES} YAML aliases, not {aliases}. Write the values out.")
    loader = yaml.SafeLoader(_stream(content, path))
    document = loader.get_single_node()
    if document is None:
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise BadInputError(f"{path} must have a line for each option, such as `max-model-len: 32K`.")
    for _, value in document.value:
        for node in value.value if isinstance(value, yaml.SequenceNode) else [value]:
            _keep_as_written(node)
    entries = {str(key).removeprefix("--"): value for key, value in loader.construct_document(document).items()}
    return {key: value for key, value in entries.items() if _asks_for_something(key, value)}


def _stream(content: bytes, path: Path) -> io.BytesIO:
    """PyYAML's errors name a stream, and do not quote its lines, which may hold a key."""
    stream = io.BytesIO(content)
    stream.name = str(path)
    return stream


def _keep_as_written(node: yaml.Node) -> None:
    """YAML would read the name 3.10 as 3.1, and the revision 0123456 as an octal number."""
    if node.tag.removeprefix(_TAG) in ("int", "float", "timestamp"):
        node.tag = f"{_TAG}str"

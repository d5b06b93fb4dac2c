"""Text carries marks for what cannot be resolved and for what is secret.

The marks are made of Unicode's noncharacters and hold no space or quote. So they survive splitting, joining and being
parsed again, and only a word that Snug needs has to be resolved.
"""

import re
from dataclasses import dataclass

_UNRESOLVED = "\ufdd0"
_UNSET = "\ufdd1"
_END = "\ufdd2"
_SECRET = "\ufdd3"
_GAP = re.compile(f"[{_UNRESOLVED}{_UNSET}]((?:[0-9a-f]{{2}})+){_END}")
_UNSET_GAP = re.compile(f"{_UNSET}[0-9a-f]+{_END}")
_SECRET_NAME = re.compile(r"(key|keys|token|secret|password|passwd|[_-]pass|credentials?)$", re.IGNORECASE)
_UNDECODED = re.compile("[\ufffd\ud800-\udfff]")


def unresolved(cause: str) -> str:
    """Return a mark for a value that only running the script would give."""
    return f"{_UNRESOLVED}{cause.encode().hex()}{_END}"


def unset(name: str) -> str:
    """Return a mark for a variable that has no value. A test takes it for empty, as a shell does."""
    cause = f"the script's argument ${name}" if name.isdecimal() else f"${name}, which is not set"
    return f"{_UNSET}{cause.encode().hex()}{_END}"


def names_a_secret(name: str) -> bool:
    """Tell whether a variable or a flag is named like HF_TOKEN or --api-key, and not like MAX_TOKEN or MODEL_KEY."""
    return bool(_SECRET_NAME.search(name)) and not re.search("max|num|model", name, re.IGNORECASE)


def guarded(name: str, value: str) -> str:
    """Return a variable's value, with each of its words marked if the name is a secret's."""
    return _as_secret(value) if names_a_secret(name) else value


def part_of(whole: str, part: str) -> str:
    """Return a part of some text, marked if the whole holds a secret."""
    return _as_secret(part) if _SECRET in whole else part


def _as_secret(value: str) -> str:
    return re.sub(rf"(?<=\S)(?<!{_SECRET})(?!\S)", _SECRET, value)


def resolved(marked: str) -> str | None:
    """Return the text as a shell would have it, or None if that cannot be known."""
    return None if _UNRESOLVED in marked else _UNSET_GAP.sub("", marked).replace(_SECRET, "")


@dataclass(frozen=True)
class Word:
    """This is one argument of a command."""

    marked: str

    @property
    def text(self) -> str:
        """This is what is known of the word."""
        return _GAP.sub("", self.marked).replace(_SECRET, "")

    @property
    def gap(self) -> str:
        """This names the first part of the word that is not known, and is empty if all are."""
        found = _GAP.search(self.marked)
        if found:
            return bytes.fromhex(found[1]).decode(errors="replace")
        return "characters that are not in UTF-8" if _UNDECODED.search(self.marked) else ""

    @property
    def is_unset(self) -> bool:
        """Tell whether the word is only variables that have no value."""
        return bool(self.gap) and resolved(self.marked) == ""

    @property
    def is_secret(self) -> bool:
        return _SECRET in self.marked

"""A case is one thing to record. The process that compares passes it to the processes that record."""

import hashlib
from pathlib import Path
from typing import Any, Literal

import msgspec

Kind = Literal["logits", "plans", "compiled"]


class Case(msgspec.Struct, frozen=True):
    """A case of `plans` lists each launch with its best tile. One of `compiled` asks the compiler which tile fits."""

    kind: Kind
    name: str
    model: str  # a checkpoint's folder, or a config
    options: dict[str, Any]  # as `LLM` spells them

    @property
    def title(self) -> str:
        return f"{self.kind}/{self.name}"

    def file_in(self, recordings: Path) -> Path:
        """Return where its recording goes. A case that has been edited gets another file."""
        digest = hashlib.sha256(msgspec.json.encode(self)).hexdigest()
        return recordings / f"{self.title}-{digest[:8]}.json"

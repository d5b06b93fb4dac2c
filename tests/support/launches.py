"""What `snug serve --from-command` makes of a text."""

import pytest

from snugllm.compat.line import read_line
from snugllm.compat.translate import Translation
from snugllm.spec.errors import BadInputError


def translate(text, *, serving=True, **given):
    line = Translation(read_line(text), given, serving=serving)
    return line.values, "\n".join(line.warnings)


def refusal(text):
    with pytest.raises(BadInputError) as raised:
        translate(text)
    return str(raised.value)

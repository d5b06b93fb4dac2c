"""Some clients send back only the `encrypted_content` of reasoning, so that field carries the text too.

The same client is shown the text, so there is nothing to hide, and it is only encoded.
"""

import base64

_PREFIX = "snug:"


def seal(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def unseal(sealed: str) -> str:
    """Return the reasoning. What another server sealed cannot be read, and the conversation goes on without it."""
    if not sealed.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(sealed.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return ""

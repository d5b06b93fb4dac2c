"""Each request gets an id, and one line in the log when it ends. The line never has a prompt or an answer."""

import json
import logging
import re
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from snugllm.text.generation import Generation

logger = logging.getLogger(__name__)

ID_HEADER = "x-request-id"
CLIENT_LEFT = "The client left."

_USABLE_ID = re.compile(r"[!-~]{1,128}")
_POLLED_ROUTES = ("/health", "/health_generate", "/metrics")  # Only their failures are logged.
_RECORD_KEY = "snug.record"

_LONGEST_REASON = 500
_QUOTATION = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1).)*\1?""", re.DOTALL)  # It may have been cut short.
# After a colon come a library's or a template's words, which may quote without marks. A count of tokens is Snug's.
_OWN_WORDS = re.compile(r"(?:\S+: )?(?:[^:{\[]|:(?= \d+ tokens > ))*")


@dataclass
class RequestRecord:
    """Those who serve a request fill in its record."""

    request_id: str
    arrived: float = field(default_factory=time.monotonic)
    status: int = 500  # which uvicorn sends if the app sends none
    generations: Sequence[Generation] = ()
    first_token: float | None = None  # when it left the engine
    reason: str | None = None  # for which the request was refused, or ended early

    def line(self, method: str, path: str) -> str:
        words = [time.strftime("%H:%M:%S"), method, f"{quote(path):.200}", str(self.status), f"id={self.request_id}"]
        if self.generations:
            words += self._counts()
        if self.first_token is not None:
            words.append(f"first_token={self.first_token - self.arrived:.3f}s")
        words.append(f"total={time.monotonic() - self.arrived:.3f}s")
        if self.reason:
            words.append(f"reason={json.dumps(_without_quotations(self.reason))}")
        return " ".join(words)

    def _counts(self) -> list[str]:
        """As in the metrics, a prompt counts once for each of its answers."""
        prompt = sum(len(generation.job.prompt) for generation in self.generations)
        cached = sum(generation.cached_tokens for generation in self.generations)
        answer = sum(len(generation.token_ids) for generation in self.generations)
        return [f"prompt={prompt}", f"cached={cached}", f"answer={answer}"]


def record_of(scope: Scope) -> RequestRecord:
    record: RequestRecord = scope[_RECORD_KEY]
    return record


class RequestLog:
    """It goes around the whole app, so that it sees every refusal."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get(ID_HEADER, "")
        record = RequestRecord(given if _USABLE_ID.fullmatch(given) else uuid.uuid4().hex)

        async def send_recorded(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                headers = [*message.get("headers", ()), (ID_HEADER.encode(), record.request_id.encode())]
                message = {**message, "headers": headers}
            elif record.status >= 400:
                record.reason = record.reason or _reason_in(message.get("body", b""))
            await send(message)

        try:
            await self._app({**scope, _RECORD_KEY: record}, receive, send_recorded)
        finally:
            if record.status != 200 or scope["path"] not in _POLLED_ROUTES:
                logger.info(record.line(scope["method"], scope["path"]))


def _without_quotations(reason: str) -> str:
    """Leave out what an error may have taken from the request, which only the client may read."""
    unquoted = _QUOTATION.sub("...", reason[:_LONGEST_REASON])
    own_words = _OWN_WORDS.findall(unquoted)[0]
    return unquoted if own_words == unquoted else f"{own_words}..."


def _reason_in(body: bytes) -> str:
    """Every API has its error's message in the same place. A refused preflight has plain text."""
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError):
        return body.decode(errors="replace")

"""uvicorn's fast HTTP protocol, with the bound on headers that it lacks."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from snugllm.server.limits import LONGEST_HEAD

_REFUSAL = b"HTTP/1.1 431 Request Header Fields Too Large\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class Connection(HttpToolsProtocol):
    _head: int | None = None  # bytes so far of a request's line and headers, until they end

    def on_message_begin(self) -> None:
        self._head = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head = None
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head is not None and not self.transport.is_closing():
            self._head += len(data)
            if self._head > LONGEST_HEAD:
                self.transport.write(_REFUSAL)
                self.transport.close()

"""The guard decides which web pages may call the server, and which names it answers to.

A browser sends a page's requests to any address, loopback included, and says in `Origin` whose they are. A page can
also point its own DNS name at this machine, which is called rebinding. Then only the `Host` header gives it away.
"""

import ipaddress
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from snugllm.server.errors import Failure
from snugllm.server.request_log import ID_HEADER
from snugllm.spec.addresses import ANY, DEFAULT_PORTS, Authority, is_loopback
from snugllm.spec.server_options import ServerOptions
from snugllm.system.site import LOOPBACK


class Binding(NamedTuple):
    """A binding says where the server listens."""

    name: str = LOOPBACK  # as --host has it
    address: str = LOOPBACK  # that the name stands for


class BrowserGuard:
    """It refuses foreign pages and hosts with 403, and gives CORS headers to the pages that the options list."""

    def __init__(self, app: ASGIApp, options: ServerOptions, binding: Binding) -> None:
        self._app = app
        self._origins = options.origins
        self._hosts = options.hosts
        self._bound_name = binding.name.lower().removesuffix(".")
        has_key = options.api_key is not None
        self._checks_pages = not has_key and ANY not in self._origins
        is_exposed_to_rebinding = not has_key and is_loopback(binding.address)
        self._checks_hosts = (is_exposed_to_rebinding or bool(self._hosts)) and ANY not in self._hosts
        # This goes around all else, so that a preflight needs no key and a page can read why it was refused.
        self._admit_with_cors: ASGIApp = self._admit
        if self._origins:
            self._admit_with_cors = CORSMiddleware(
                self._admit,
                allow_origins=self._origins,
                allow_methods=["*"],
                allow_headers=["*"],
                allow_private_network=True,
                expose_headers=["Retry-After", ID_HEADER],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_listed = ANY in self._origins or Headers(scope=scope).get("origin") in self._origins
        app = self._admit_with_cors if is_listed else self._admit
        await app(scope, receive, send)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        reached_address = scope["server"][0]
        objections = [self._objection_to_host(headers, reached_address), self._objection_to_page(headers)]
        message = " ".join(objection for objection in objections if objection)
        app = Failure(403, message).response(scope["path"]) if message else self._app
        await app(scope, receive, send)

    def _objection_to_host(self, headers: Headers, reached_address: str) -> str | None:
        header = headers.get("host")
        if not self._checks_hosts or not header:  # Browsers always send one, and some load balancers' probes do not.
            return None
        authority = _authority(header)
        if authority and (authority.host == reached_address or self._is_own_name(authority.host)):
            return None
        return f"This server does not answer to the host {header!r:.200}. If that is yours, add it to --allowed-hosts."

    def _objection_to_page(self, headers: Headers) -> str | None:
        if not self._checks_pages:
            return None
        origin = headers.get("origin")
        if origin is None:
            if not _is_embedded_by_another_site(headers):
                return None
            return (
                "This server has no API key, so a web page may not embed it. "
                "Call it with fetch() from a page that is in --allowed-origins."
            )
        if origin in self._origins or self._is_own_origin(origin, host_header=headers.get("host", "")):
            return None
        return (
            f"This server has no API key, so it refuses web pages from {origin!r:.200}. "
            "If you trust that origin, add it to --allowed-origins."
        )

    def _is_own_name(self, host: str) -> bool:
        name = host.removesuffix(".")
        if is_loopback(name) or name == self._bound_name or name in self._hosts:
            return True
        return any(name.endswith(listed.removeprefix(ANY)) for listed in self._hosts if listed.startswith("*."))

    def _is_own_origin(self, origin: str, *, host_header: str) -> bool:
        """Say whether the page came from the place that it calls, as one behind the same proxy does."""
        scheme, _, rest = origin.partition("://")
        page = _authority(rest)
        called = _authority(host_header)
        if scheme not in DEFAULT_PORTS or page is None or called is None:
            return False
        if (page.port or DEFAULT_PORTS[scheme]) != (called.port or DEFAULT_PORTS[scheme]):
            return False
        if is_loopback(page.host) and is_loopback(called.host):
            return True
        # Under rebinding the two are equal as well, so the host must be one that no stranger can point here.
        return page.host == called.host and (_is_address(page.host) or self._is_own_name(page.host))


def _is_embedded_by_another_site(headers: Headers) -> bool:
    """Images, scripts and frames are fetched without `Origin`. So is a link that the user follows, which may pass."""
    is_from_elsewhere = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    return is_from_elsewhere and headers.get("sec-fetch-dest") != "document"


def _authority(text: str) -> Authority | None:
    try:
        return Authority.read(text)
    except ValueError:
        return None


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True

"""These read the origins, host names and URLs that options list. Each raises ValueError with the fix."""

import ipaddress
import json
import re
from typing import NamedTuple
from urllib.parse import urlsplit

ANY = "*"
"""In a list of origins or hosts, this stands for all of them."""

DEFAULT_PORTS = {"http": 80, "https": 443}

_AUTHORITY = re.compile(r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<name>[\w-]+(?:\.[\w-]+)*\.?))(?::(?P<port>[0-9]{1,5}))?")
_JSON_LIST = re.compile(r"""\s*\[\s*["'\]]""")  # An IPv6 address begins with a bracket too.
_API_PATH = re.compile(r"/v1(/chat/completions|/completions|/responses|/messages|/models)?$")
_HIGHEST_PORT = 65535
_LONGEST_AUTHORITY = 260  # characters of the longest name that DNS allows, with a port


class Authority(NamedTuple):
    """An authority is a host, spelled as browsers send it, and perhaps a port, as in a URL or a `Host` header."""

    host: str
    port: int | None

    @classmethod
    def read(cls, text: str) -> "Authority":
        found = _AUTHORITY.fullmatch(text)
        if not found or len(text) > _LONGEST_AUTHORITY:
            raise ValueError("it needs a host's name or address, like chat.example.com, 10.0.0.1:8000 or [::1]")
        port = int(found["port"]) if found["port"] else None
        if port is not None and not 0 < port <= _HIGHEST_PORT:
            raise ValueError(f"a port is a number from 1 to {_HIGHEST_PORT}")
        if found["ipv6"]:
            return cls(host=str(ipaddress.IPv6Address(found["ipv6"])), port=port)
        return cls(host=found["name"].encode("idna").decode().lower(), port=port)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port is None else f"{host}:{self.port}"


def split_list(given: str | list[str]) -> list[str]:
    """Give the items of a list, each of whose texts may hold several: between commas or spaces, or as JSON."""
    items = []
    texts = [given] if isinstance(given, str) else given
    for text in texts:
        if not _JSON_LIST.match(text):
            items += text.replace(",", " ").split()
            continue
        listed = json.loads(text)
        if not all(isinstance(item, str) for item in listed):
            raise ValueError("a JSON list may hold only strings")
        items += split_list(listed)
    return items


def read_origin(text: str) -> str:
    """Spell an origin as browsers do in their `Origin` header."""
    if text.lower() in (ANY, "null", "file://"):
        return text.lower()
    if ANY in text:
        raise ValueError("write each origin in full, or * alone for all")
    scheme, separator, rest = text.lower().partition("://")
    if not separator or not re.fullmatch(r"[a-z][a-z0-9+.-]*", scheme):
        raise ValueError("an origin begins with its scheme, like http://localhost:3000 or https://chat.example.com")
    if re.search(r"[/?#]", rest.rstrip("/")):
        raise ValueError("browsers do not tell one page of a site from another, so leave out all after host and port")
    authority = Authority.read(rest.rstrip("/"))
    if authority.port == DEFAULT_PORTS.get(scheme):
        authority = authority._replace(port=None)
    return f"{scheme}://{authority}"


def read_host(text: str) -> str:
    """Give the name alone, since it counts with any port. `*.example.com` stands for that domain's subdomains."""
    if text == ANY:
        return text
    if text.startswith("*."):
        return "*." + Authority.read(text.removeprefix("*.")).host.removesuffix(".")
    authority = re.sub(r"(?i)^https?://", "", text).rstrip("/")
    if authority.count(":") > 1 and not authority.startswith("["):
        authority = f"[{authority}]"
    return Authority.read(authority).host.removesuffix(".")


def read_peer(text: str) -> str:
    """Give the URL under which a node has its routes. A path before the API's own is kept, since it is a proxy's."""
    url = urlsplit(text)
    if url.scheme not in DEFAULT_PORTS or "@" in url.netloc:
        raise ValueError("write each as the router has it, like http://10.0.0.1:8000")
    if url.query or url.fragment:
        raise ValueError("a node's URL has no query or fragment, so leave out all from the ? or #")
    path = _API_PATH.sub("", url.path.rstrip("/")).rstrip("/")
    return f"{url.scheme}://{Authority.read(url.netloc)}{path}"


def is_loopback(host: str) -> bool:
    """Say whether a name or address means this machine, whatever a DNS server may answer."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped.is_loopback
    return address.is_loopback

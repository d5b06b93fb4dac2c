"""These regular expressions are for a string's `format`, where llguidance's JSON cannot be used.

That is so for keys, and for strings between markers. None matches a character that JSON would escape.
"""

_HEX = "[0-9a-fA-F]"

_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MONTH_AND_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_AND_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_HOUR_AND_MINUTE})"

_LABEL = "[0-9A-Za-z](?:[0-9A-Za-z-]{0,61}[0-9A-Za-z])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = r"[0-9A-Za-z!#$%&'*+=?^_`{|}~-]+"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"
_IN_URI = rf"(?:[0-9A-Za-z._~!$&'()*+,;=:@\/?-]|%{_HEX}{{2}})*"


def _units(letters: str) -> str:
    """Return an expression for one number or more, each with one of these units, in this order."""
    optional = [f"(?:[0-9]+{letter})?" for letter in letters]
    forms = (f"[0-9]+{letter}{''.join(optional[place:])}" for place, letter in enumerate(letters, 1))
    return f"(?:{'|'.join(forms)})"


def _groups(least: int, most: int) -> str:
    """Return an expression for so many of an IPv6 address's groups."""
    if not most:
        return ""
    group = f"{_HEX}{{1,4}}"
    some = f"{group}(?::{group}){{{max(0, least - 1)},{most - 1}}}"
    return some if least else f"(?:{some})?"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_IPV6 = "|".join([_groups(8, 8), *(f"{_groups(before, before)}::{_groups(0, 7 - before)}" for before in range(8))])

FORMAT_EXPRESSIONS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:[0-9]+W|{_units('YMD')}(?:T{_units('HMS')})?|T{_units('HMS')})",
    "email": rf"{_ATOM}(?:\.{_ATOM})*@{_HOSTNAME}",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "uri": f"[A-Za-z][0-9A-Za-z+.-]*:{_IN_URI}(?:#{_IN_URI})?",
    "uuid": _uuid(),
    **{f"uuid{version}": _uuid(str(version), variant="[89abAB]") for version in range(1, 9)},
}

"""E-mail and IP addresses are replaced by ones that are reserved for examples (RFC 2606, 5737 and 3849).

datatrove's own patterns take quadratic time on a long word, find addresses inside longer numbers, and lack IPv6.
"""

import ipaddress

import regex

_LETTER = r"[\p{Latin}\d]"
_EMAIL = regex.compile(
    rf"{_LETTER}(?:{_LETTER}|[._%+'-]){{0,63}}+@(?:(?:{_LETTER}|-){{1,63}}\.){{1,8}}\p{{Latin}}{{2,24}}"
)
_IPV4 = regex.compile(r"(?<![0-9A-Za-z]|\d\.)(?:[0-9]{1,3}\.){3}[0-9]{1,3}(?![0-9A-Za-z]|\.\d)")
_IPV6 = regex.compile(r"(?<![0-9A-Za-z:])[0-9A-Fa-f]{3,4}(?::[0-9A-Fa-f]{0,4}){2,7}(?<!:)(?![0-9A-Za-z]|:[0-9A-Fa-f])")


def redacted(text: str) -> str:
    if "@" in text:
        text = _EMAIL.sub("email@example.com", text)
    text = _IPV4.sub(lambda found: "192.0.2.1" if _is_address(found[0]) else found[0], text)
    return _IPV6.sub(lambda found: "2001:db8::1" if _is_address(found[0]) else found[0], text) if ":" in text else text


def _is_address(text: str) -> bool:
    """An IPv6 address that is in use starts with 2, 3 or f, unlike `100::2` or `add::a` in code."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return address.version == 4 or not address.is_reserved

"""A URL's password and query are taken out as soon as it is read, so that no flag, log line or file can hold them.

A web address keeps a hash of them as its fragment, since `?id=a` and `?id=b` are different files.
"""

import hashlib
import os
import re
from functools import cache

from pretrain.redaction import HASH, LOGIN, SCHEME, split_at_queries
from pretrain.redaction import redacted as redacted

_HASHED = re.compile(rf"https?://.*{HASH}")
_secrets: dict[str, tuple[str, str]] = {}  # the login and the query, by the URL that stands for them


def is_url(name: str) -> bool:
    return re.match(f"{SCHEME}/*[^/]", name) is not None


def without_credentials(text: str) -> str:
    """Redact a flag or an argument. The process remembers what was dropped, for `credentials_of`."""
    logins, bare = {}, text
    while found := LOGIN.search(bare):
        logins[found.start()] = found["login"]
        bare = bare[: found.end("scheme")] + bare[found.end() :]
    shown, start = "", 0
    for part, query in split_at_queries(bare):
        for found in re.finditer(rf"(?is){SCHEME}.*?(?=,\s*{SCHEME}|$)|.+?(?={SCHEME}|$)", part):
            is_last = bool(query) and found.end() == len(part)
            url, comma, rest = (found[0], "", "") if is_last else found[0].partition(",")
            shown += _remembered(url, logins.get(start + found.start(), ""), query if is_last else "") + comma + rest
        start += len(part) + len(query)
    return shown


def lacks_credentials(url: str) -> bool:
    """Tell whether this is a stored web address, whose query or password this process was not given."""
    return bool(_HASHED.match(url)) and url not in _secrets


def credentials_of(url: str) -> tuple[str, str]:
    """Return the `user:password` and the `?query` that a URL, or the nearest one in its bucket, was given with."""
    if _HASHED.match(url):
        login, query = _secrets[url]
        return login, query.partition("#")[0]
    nearby = [known for known in _secrets if known.split("/")[:3] == url.split("/")[:3] and "#" not in known]
    nearest = max(nearby, key=lambda known: len(os.path.commonpath([known, url])), default="")
    login, query = _secrets.get(nearest, ("", ""))
    return login, query if f"{url}/".startswith(f"{nearest}/") or f"{nearest}/".startswith(f"{url}/") else ""


def _remembered(url: str, login: str, query: str) -> str:
    if not login and not query:
        return url
    is_web = url.lower().startswith(("http://", "https://"))
    # A password doesn't choose the file, though its user may.
    url = f"{url.replace(',', '%2C')}#{_hash(url, login.partition(':')[0], query)}" if is_web else url.rstrip("/")
    # A library's error may quote the address, and `redacted` would take a space for its end.
    _secrets[url] = login.replace(" ", "%20"), query.replace(" ", "%20")
    return url


@cache
def _hash(url: str, user: str, query: str) -> str:
    """Hash with scrypt (Percival, 2009), which makes a short secret slow to guess."""
    return hashlib.scrypt(os.fsencode(user + query), salt=os.fsencode(url), n=1 << 14, r=8, p=1, dklen=6).hex()

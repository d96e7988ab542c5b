"""The passwords and queries of URLs, which hold keys and signatures, are found in any text and cut from it."""

import glob
import os
import re
from collections.abc import Iterator

SCHEME = r"[a-z][a-z0-9+.-]{1,30}://"
# A password may hold / and @, but `host:8080/a@b` has none. Only on the web is a name without a password a token.
_PASSWORD = r"[^/@:?#\[\s]*:(?!\d+[/,?#]|//|\s)[^@\s]*(?: [^@/\s]+)?(?:@[^/?\s]*)?"
_TOKEN = r"(?:(?<=http://)|(?<=https://))[^/@,?#\s]+"
LOGIN = re.compile(rf"(?P<scheme>{SCHEME})(?P<login>{_PASSWORD}|{_TOKEN})@(?=[^@])", re.IGNORECASE)
HASH = r"#[0-9a-f]{12}(?![^,\s)'\":;./])"
# In a bucket a ? may belong to a glob, so there a query has an = or is one long word.
_WEB_QUERY = rf"https?://(?:(?!,{SCHEME})[^?#\"\s]){{,2000}}(?=\?|(?!{HASH})#)"
_BUCKET_QUERY = rf"{SCHEME}[^?,\"\s]{{,2000}}(?=\?[^=,/\s]*=|\?[\w%+-]{{16}}[^.,/\s]*(?:[,\s]|$))"
_BEFORE_QUERY = re.compile(f"{_WEB_QUERY}|{_BUCKET_QUERY}", re.IGNORECASE)
# These are for what was meant as a URL, but lacks its scheme or a slash.
_LOOSE_LOGIN = re.compile(r"(?<![^\s'\"=,/])[\w.%+-]+:(?!/|\d+/)[^\s@]{1,200}@(?=[\w-]+[./:])")
_LOOSE_QUERY = re.compile(
    r"(?<![^\s'\"=,])((?:https?:|[\w-]+(?:\.[\w-]+)+(?::\d+)?/)[^\s?,]*|[^\s?,]*(?=\?[\w.%-]+=))\?\S*[^\s.,:;)'\"]"
)


def holds_credentials(text: str) -> bool:
    """Tell whether a text holds a URL with a password or a query."""
    queries = (text[found.end()] == "?" for found in _BEFORE_QUERY.finditer(text))
    return bool(LOGIN.search(text)) or any(queries)


def redacted(text: str) -> str:
    """Drop the passwords and the queries of all URLs in a text, mistyped ones too."""
    words = re.split(r"(\s+)", LOGIN.sub(r"\g<scheme>", text))
    bare = "".join("".join(part for part, _ in split_at_queries(word, "'\");:.")) for word in words)
    return _LOOSE_QUERY.sub(r"\1", _LOOSE_LOGIN.sub("", bare))


def split_at_queries(text: str, closing: str = "") -> Iterator[tuple[str, str]]:
    """Yield each query with the text before it, and then the rest. A comma ends a URL only before another source."""
    start = at = 0
    while found := _BEFORE_QUERY.search(text, at):
        commas = (x for x in range(found.start(), len(text)) if text[x] == "," and _begins_a_source(text[x + 1 :]))
        at = next(commas, max(found.end() + 1, len(text.rstrip(closing))))
        if at > found.end():
            yield text[start : found.end()], text[found.end() : at]
            start = at
    yield text[start:], ""


def _begins_a_source(text: str) -> bool:
    name = os.path.expanduser(text.partition(",")[0])
    is_named = not text[:1].strip() or name == "sample" or bool(re.match(SCHEME, text, re.IGNORECASE))
    return is_named or os.path.exists(name) or any(glob.iglob(name))

"""Text is scanned for keys, tokens and passwords by the plugins of detect-secrets.

Only their `analyze_string` is called, since `analyze_line` may send what it finds to its service to verify it.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import PurePath
from typing import Any

from pretrain.redaction import holds_credentials

# In these, a value with no quotes is a name, not a literal.
_SOURCE_SUFFIXES = (".py", ".pyi", ".ipynb", ".js", ".ts", ".go", ".rs", ".java", ".c", ".h", ".cc", ".cpp", ".cu")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30}")  # which detect-secrets doesn't know
_RANDOM_LOOKING = re.compile(r"[A-Za-z0-9+/_=-]{20,}")
_PIECE = 1000  # characters; some patterns take quadratic time on a long line


def secret_in(name: str, lines: Sequence[str]) -> str | None:
    """Return the kind of the first secret in these lines of the file `name`."""
    pieces = [line[at : at + _PIECE] for line in lines for at in range(0, len(line), _PIECE // 2)]
    return next(_kinds(list(dict.fromkeys(pieces)), PurePath(name).suffix.lower() in _SOURCE_SUFFIXES), None)


def _kinds(lines: list[str], is_source: bool) -> Iterator[str]:
    from detect_secrets.filters import heuristic
    from detect_secrets.plugins import high_entropy_strings, keyword

    text = "\n".join(lines)
    if holds_credentials(text):
        yield "a URL with a password or a query"
    if _HUB_TOKEN.search(text):
        yield "Hugging Face token"
    harmless = (heuristic.is_templated_secret, heuristic.is_prefixed_with_dollar_sign, heuristic.is_sequential_string)
    for plugin in _plugins():
        if isinstance(plugin, keyword.KeywordDetector):
            patterns = None if is_source else keyword.CONFIG_DENYLIST_REGEX_TO_GROUP
            suspects = filter(re.compile(keyword.DENYLIST_REGEX, re.IGNORECASE).search, lines)
            found = [secret for line in suspects for secret in plugin.analyze_string(line, patterns)]
        elif isinstance(plugin, high_entropy_strings.HighEntropyStringsPlugin):
            words = {word.rstrip("=").rpartition("=")[2] for word in _RANDOM_LOOKING.findall(text)}
            candidates = (x for word in words if len(word) >= 20 for x in plugin.analyze_string(f'"{word}"'))
            found = [x for x in candidates if plugin.calculate_shannon_entropy(x) > plugin.entropy_limit]
        else:
            if any(plugin.analyze_string(text)):
                yield plugin.secret_type
            continue
        if any(secret and not any(test(secret) for test in harmless) for secret in found):
            yield plugin.secret_type


@cache
def _plugins() -> list[Any]:
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class

    classes: dict[str, Any] = get_mapping_from_secret_type_to_class()
    return [plugin() for kind, plugin in classes.items() if kind != "Public IP (ipv4)"]  # a version looks the same

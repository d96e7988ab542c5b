import json
import sys
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from pretrain.commands import Command, parsed
from pretrain.config.flags import ReadingFlags
from pretrain.config.spec import at_least, flag

# Valid inside a JSON string, but many programs split lines at them, and a terminal obeys the control codes.
_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), 0x2028, 0x2029)}


@dataclass(frozen=True)
class PreviewFlags(ReadingFlags):
    """Preview"""

    limit: int = flag(10, "How many documents to print; 0 prints all.", at_least(0))
    streaming: bool = flag(False, "Read a hub data set without downloading it.")


def preview(**values: Any) -> None:
    from pretrain.data.sources import open_corpora

    flags = parsed(PreviewFlags, values)
    documents = chain.from_iterable(corpus.train.documents() for corpus in open_corpora(flags, flags.streaming))
    is_unicode = sys.stdout.encoding.lower().replace("-", "") == "utf8"
    for document in islice(documents, flags.limit or None):
        print(json.dumps(document, ensure_ascii=not is_unicode).translate(_ESCAPES))


COMMAND = Command("Print the documents as training reads them, one JSON string a line.", PreviewFlags, preview)

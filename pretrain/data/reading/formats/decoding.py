"""From bytes to text. A byte that doesn't decode becomes a lone surrogate, which marks its record as broken."""

import codecs
import re
from collections.abc import Iterator
from itertools import chain

from pretrain.data.reading.formats import detection
from pretrain.data.reading.options import Reading
from pretrain.errors import UsageError

UNDECODABLE = "\udcff"
_MARK_ERRORS = "pretrain.mark"
_UNDEFINED_IN_1252 = b"\x81"
_ISO_2022_ESCAPE = re.compile(rb"\x1b\$[@B()]")


def text_chunks(chunks: Iterator[bytes], reading: Reading) -> Iterator[str]:
    """The text in chunks, with every line end as LF and with byte-order marks left in."""
    held = ""
    for text in _decoded(chunks, reading):
        text, held = held + text, ""
        if "\r" in text:
            if text.endswith("\r"):  # its LF may open the next chunk
                text, held = text[:-1], "\r"
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        if text:
            yield text
    if held:
        yield "\n"


def _decoded(chunks: Iterator[bytes], reading: Reading) -> Iterator[str]:
    head = next(chunks, b"")
    chunks = chain([head], chunks)
    if encoding := _evident_encoding(head, reading):
        yield from _decoded_as(encoding, chunks)
        return
    # ASCII reads the same in every candidate, so the choice waits for the first other byte.
    line = 1
    for chunk in chunks:
        if chunk.isascii():
            line += chunk.count(b"\n")
            yield chunk.decode("ascii")
            continue
        chunk += next(chunks, b"")
        rest = chain([chunk], chunks)
        if detection.is_mostly_utf8(chunk):
            yield from _decoded_as("utf-8", rest)
        else:
            yield from _decoded_legacy(chunk, rest, line, reading)
        return


def _evident_encoding(head: bytes, reading: Reading) -> str | None:
    """The encoding that the start of the file, or the user, settles."""
    if marked := detection.marked_encoding(head):
        return marked
    asked = reading.options.encoding and codecs.lookup(reading.options.encoding).name
    if asked and asked.startswith(("utf-16", "utf-32")):
        return asked if asked.endswith("e") else detection.unmarked_wide_encoding(head) or f"{asked}-le"
    if wide := detection.unmarked_wide_encoding(head):
        return wide
    if description := detection.why_not_text(head):
        raise UsageError(f"{reading.name} is {description}")
    if not asked and head.isascii() and _ISO_2022_ESCAPE.search(head):
        raise UsageError(f"{reading.name} is not UTF-8; name its encoding, as in --encoding iso2022_jp")
    if asked and not asked.startswith("utf-8") and _is_surely_utf8(head):
        reading.notices.say("encoding", f"{reading.name} is UTF-8, so --encoding {asked} is not applied to it")
        return "utf-8"
    return asked


def _is_surely_utf8(head: bytes) -> bool:
    """A few bytes of another encoding can be valid UTF-8 by chance; a dozen can't."""
    beyond_ascii = len(head) - len(head.decode("ascii", "ignore"))
    return beyond_ascii >= 12 and detection.is_utf8(head)


def _decoded_as(encoding: str, chunks: Iterator[bytes]) -> Iterator[str]:
    # surrogateescape would do, but it gives up on the bytes below 128 that UTF-16 and GBK can fail on.
    codecs.register_error(_MARK_ERRORS, _mark)
    decoder = codecs.getincrementaldecoder(encoding)(_MARK_ERRORS)
    yield from map(decoder.decode, chunks)
    yield decoder.decode(b"", True)


def _mark(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return UNDECODABLE, error.end


def _decoded_legacy(sample: bytes, chunks: Iterator[bytes], line: int, reading: Reading) -> Iterator[str]:
    if not _reads_as_windows_1252(sample):
        lines = sample.splitlines()
        if reading.options.max_bad_records and 2 * sum(not text.isascii() for text in lines) <= len(lines):
            yield from _decoded_as("utf-8", chunks)  # stray bytes, in records that the user lets us skip
            return
        raise _unknown_encoding(sample, line, reading)
    reading.notices.say(
        "encoding", f"{reading.name} is not UTF-8; reading it as Windows-1252 (cp1252). --encoding names another"
    )
    for chunk in chunks:
        if not _reads_as_windows_1252(chunk):
            raise _unknown_encoding(chunk, line, reading)
        line += chunk.count(b"\n")
        # Lines of UTF-8 joined to this file would come out garbled, so they are made undecodable.
        yield detection.MOJIBAKE.sub(_UNDEFINED_IN_1252, chunk).decode("cp1252", "surrogateescape")


def _reads_as_windows_1252(data: bytes) -> bool:
    foreign = b"\n".join(
        text for text in data.splitlines() if not text.isascii() and not detection.is_utf8(text + b" ")
    )
    return detection.is_plausibly_windows_1252(foreign)


def _unknown_encoding(sample: bytes, line: int, reading: Reading) -> UsageError:
    line += next((index for index, text in enumerate(sample.splitlines()) if not detection.is_utf8(text + b" ")), 0)
    guess = detection.likeliest_encoding(sample)
    example = f"it may be --encoding {guess}" if guess else "as in --encoding gbk"
    return UsageError(
        f"{reading.name}, line {line}: the text is neither UTF-8 nor plausible as Windows-1252; "
        f"name its encoding ({example}) and check the result with `pretrain preview`"
    )

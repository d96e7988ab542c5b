"""chardet names a file's encoding. An undecodable byte becomes a lone surrogate, which marks its record as broken."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import chain

import chardet

from pretrain.data.reading.options import ReadContext
from pretrain.errors import UsageError

# chardet is shown the text around other bytes, since long runs of ASCII would drown them.
_LONG_ASCII = re.compile(rb"(?<![\t\n\r -~])([\t\n\r -~]{20})[\t\n\r -~]+([\t\n\r -~]{20})")
_LEAST_CONFIDENCE, _CLOSE = 0.1, 0.85
# surrogateescape would do, but it gives up on the bytes below 128 that UTF-16 and GBK can fail on.
_MARK_ERRORS = "pretrain.mark"
codecs.register_error(_MARK_ERRORS, lambda error: ("\udcff", error.end))


def text_chunks(chunks: Iterator[bytes], context: ReadContext) -> Iterator[str]:
    """Yield the text with every line end as LF."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    yield from filter(None, map(newlines.decode, _decoded(chunks, context)))
    yield newlines.decode("", final=True)


def likely_encodings(data: bytes) -> list[str]:
    """List the encodings that chardet can't choose between, the likeliest first; for binary data, none."""
    sample = data if b"\0" in data else _LONG_ASCII.sub(rb"\1 \2", data)  # its share of zeros tells UTF-16
    guesses = chardet.detect_all(
        sample,
        ignore_threshold=True,
        max_bytes=len(sample) + 1,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        prefer_superset=True,
    )
    best = guesses[0]["confidence"]
    is_weak = best < _LEAST_CONFIDENCE and guesses[0]["encoding"] != "Windows-1252"
    close = [x["encoding"] for x in guesses if x["encoding"] and (is_weak or x["confidence"] >= _CLOSE * best)]
    by_text = {sample.decode(name, "replace"): name for name in reversed(close)}
    # A few stray zeros can pass for UTF-16 with no byte-order mark, in which the spaces would vanish.
    lost = {name: sample.count(b" ") - text.count(" ") for text, name in by_text.items()}
    names = (codecs.lookup(name).name for name in close if name in lost)
    return [name for name in names if not name.endswith(("-le", "-be")) or 12 * max(lost.values()) < len(sample)]


def _decoded(chunks: Iterator[bytes], context: ReadContext) -> Iterator[str]:
    asked = context.options.encoding and codecs.lookup(context.options.encoding).name
    head, line = next(chunks, b""), 1
    # ASCII reads the same in most encodings, so the choice waits for another byte.
    if head.isascii() and not asked and likely_encodings(head) in ([], ["cp1252"]):
        while head and head.isascii():
            yield head.decode()
            head, line = next(chunks, b""), line + head.count(b"\n")
    if not (head := head + next(chunks, b"")):
        return
    encoding = _encoding(head, asked, context)
    chunks = chain([head], chunks)
    if not asked and not encoding.startswith("utf") and context.options.version > 1:
        chunks = _refusing_mixtures(chunks, encoding, context.name, line)
    if encoding not in ("utf-8", "utf-8-sig"):
        source, level = ("", "INFO") if asked or encoding.startswith("utf") else ("; --encoding overrides", "WARNING")
        shown = "Windows-1252 (cp1252)" if encoding == "cp1252" else encoding
        context.notify("encoding", f"{context.name} is read as {shown}{source}", level)
    yield from codecs.iterdecode(chunks, encoding, _MARK_ERRORS)


def _encoding(head: bytes, asked: str | None, context: ReadContext) -> str:
    found = likely_encodings(head)
    is_unicode = len(found) == 1 and found[0].startswith("utf")
    if asked:
        # One folder may hold Unicode files too. A few bytes can be valid UTF-8 by chance; a dozen can't.
        is_evident = is_unicode and (found != ["utf-8"] or len(head.translate(None, bytes(range(128)))) >= 12)
        if is_evident and not asked.endswith(("-le", "-be")):
            return found[0]
        order = "-be" if head.startswith((b"\xfe\xff", b"\0\0\xfe\xff")) else "-le"
        return asked + order if asked in ("utf-16", "utf-32") else asked
    if found and not is_unicode and context.options.version == 1:  # which knew no other encoding
        return "utf-8" if any(map(_is_utf8_line, head.splitlines())) else "cp1252"
    if not found:
        raise UsageError(f"{context.name} is a binary file; name a data file, or give --encoding if it is text")
    if len(found) > 1:
        raise UsageError(
            f"{context.name} is not UTF-8, and may be {' or '.join(found[:3])}; name its encoding with --encoding. "
            "If it is UTF-8 with broken bytes, give --encoding utf-8, which names their lines"
        )
    return found[0]


def _refusing_mixtures(chunks: Iterator[bytes], encoding: str, name: str, line: int) -> Iterator[bytes]:
    """Refuse a file that is only partly in `encoding`. One stray byte hides UTF-8 from chardet."""
    for chunk in chunks:
        whole_lines = chunk.partition(b"\n")[2]
        texts = {whole_lines.decode(each, "replace") for each in likely_encodings(whole_lines)}
        lines = list(enumerate(chunk.split(b"\n"), line))
        odd = [number for number, text in lines if _is_utf8_line(text)]
        if line > 1 and texts and whole_lines.decode(encoding, "replace") not in texts:
            odd += [number for number, text in lines if not text.isascii()]
        if odd:
            raise UsageError(
                f"{name}, line {odd[0]}: the file seems to mix encodings; give --encoding {encoding}, or --encoding "
                "utf-8 with --max_bad_records N to skip the lines that are not in it"
            )
        line = lines[-1][0]
        yield chunk


def _is_utf8_line(line: bytes) -> bool:
    return not line.isascii() and "\udcff" not in line.decode("utf-8", _MARK_ERRORS)

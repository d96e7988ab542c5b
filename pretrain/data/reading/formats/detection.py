"""Telling from its bytes whether a file is text, and in which encoding."""

import codecs
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",  # begins with UTF-16's mark, so it comes first
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_NOT_TEXT = {
    rb"PK\x03\x04": "a zip archive or an office document; unpack it, or save it as CSV or plain text",
    rb"\xd0\xcf\x11\xe0": "an office document; save it as CSV or plain text",
    rb"%PDF-\d": "a PDF; extract its text first",
    rb"\{\\rtf1": "an RTF document; save it as plain text",
    rb"(?s).{257}ustar(?:\x00|  \x00)": "a tar archive; unpack it and name the folder",
    rb"version https://git-lfs\S+\r?\noid ": "a Git LFS pointer, not the data; run `git lfs pull`",
}
_CONTROL_BYTES = bytes([*range(0x09), *range(0x0E, 0x1A), *range(0x1C, 0x20)])
_SAMPLE_BYTES = 1 << 16

# What Windows-1252 makes of UTF-8.
MOJIBAKE = re.compile(rb"[\xc2\xc3][\xa0-\xbf]|\xe2\x80[\x80-\xbf]|\xef\xbb\xbf|(?:[\xc2-\xf4][\x80-\xbf]{1,3}){2}")
_WORD_BEYOND_ASCII = re.compile(rb"(?<![A-Za-z\x80-\xff])[A-Za-z]*+[\x80-\xff][A-Za-z\x80-\xff]*")
_SYMBOL_BYTE = re.compile(rb"[\x80-\xbf\xd7\xf7]")
_UPPER, _LOWER = "À-ÖØ-ÞŠŒŽŸ", "ß-öø-ÿšœž"
_LETTER, _SYMBOL = f"[A-Za-z{_UPPER}{_LOWER}]", "[¡-¬¯-³¶¸¹¼-¿×÷ƒ†‡ˆ‰˜‚„‹›]"
_ACCENTED = f"[{_UPPER}{_LOWER}]"
_UNLIKELY_WORD = re.compile(
    f"""
      [a-z{_LOWER}][{_UPPER}]                                    # a capital after a small letter
    | {_LETTER}{_SYMBOL}+{_LETTER} | [{_UPPER}][¢-¥§¶¼-¾±]       # a symbol that stands for a letter
    | [¤¦¨¬¯¸ƒˆ˜\ufffd]                                          # characters that nobody types
    | {_ACCENTED}{{4}} | ^[{_UPPER}]{{2}}$                       # accents alone: another script
    | ^(?=.{{3}}) [^A-Za-z]* {_ACCENTED} [^A-Za-z]* {_ACCENTED} [^A-Za-z]*$
    """,
    re.VERBOSE,
)
# The letters beyond ASCII of the languages written in each encoding. A general detector scores these alike.
_ALPHABETS = {
    "cp1252": ["àâçéèêëîïôœùûüÿ", "äöüßé", "áéíñóúü", "áàâãçéêíóôõúü", "àèéìíòóùú", "åæøéóòô", "åäöéšž",
               "áðéíóúýþæöø", "àçèéíïòóúü", "áéèëíïóöúü", "äöõüšž"],
    "cp1250": ["áčďéěíňóřšťúůýž", "áäčďéíĺľňóôŕšťúýž", "ąćęłńóśźż", "áéíóöőúüű", "čćđšž", "ăâîşţ"],
    "cp1254": ["âçğıİîöşûü"],
    "cp1257": ["ąčęėįšųūž", "āčēģīķļņšūž"],
}  # fmt: skip


def marked_encoding(head: bytes) -> str | None:
    return next((encoding for mark, encoding in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)


def unmarked_wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32 with no byte-order mark, which shows in the zero bytes of its ASCII characters."""
    sample = head[:4096]
    if b"\0" not in sample:
        return None
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        try:
            text = codecs.getincrementaldecoder(encoding)().decode(sample)
        except UnicodeError:
            continue
        is_clean = all(letter.isspace() or unicodedata.category(letter) not in ("Cc", "Co") for letter in text)
        is_mostly_ascii = 2 * sum(map(str.isascii, text)) >= len(text) > 1
        if is_clean and (is_mostly_ascii or ("\n" in text and not is_utf8(sample))):
            return encoding
    return None


def why_not_text(head: bytes) -> str | None:
    """What a file is instead of text in a byte-wide encoding, with the remedy."""
    for signature, description in _NOT_TEXT.items():
        if re.match(signature, head):
            return description
    sample = head[:_SAMPLE_BYTES]
    controls = len(sample) - len(sample.translate(None, _CONTROL_BYTES))
    if is_utf8(sample):
        is_binary = controls > 2 + len(sample) // 5
    else:
        is_binary = controls > 2 + len(sample) // 50 or b"\0" in sample[:512]
    if is_binary:
        return "a binary file; name text, JSON, CSV, Parquet or Arrow, or give --encoding if it is UTF-16 text"
    return None


def is_utf8(data: bytes) -> bool:
    """Whether `data` is UTF-8, but for a last character that may be cut."""
    try:
        codecs.utf_8_decode(data, "strict", False)
    except UnicodeDecodeError:
        return False
    return True


def is_mostly_utf8(data: bytes) -> bool:
    """Whether the bytes beyond ASCII are UTF-8 with some damage, rather than another encoding."""
    text = data.decode("utf-8", "ignore")
    whole = len(text) - len(text.encode("ascii", "ignore"))
    return whole > 0 and (is_utf8(data) or whole > len(data) - len(text.encode()))


def is_plausibly_windows_1252(data: bytes) -> bool:
    """Whether the words with bytes beyond ASCII look Western, and no more like those of a neighbouring encoding."""
    words = b" ".join(_WORD_BEYOND_ASCII.findall(data)[:2000])
    text = words.decode("cp1252", "replace")
    split = text.split(" ")
    if 50 * sum(bool(_UNLIKELY_WORD.search(word)) for word in split) > len(split):
        return False
    # Icelandic and Faroese never have these letters without acute accents; misread Turkish does.
    if re.search("[ðþýÐÞÝ]", text) and not re.search("[áéíóúæÁÉÍÓÚÆ]", text):
        return False
    western = max(_alphabet_fits(_letters(words, "cp1252"), "cp1252"))
    for rival in _ALPHABETS:
        letters = _letters(words, rival)
        if len(letters) > 1 and max(_alphabet_fits(letters, rival)) > max(western + 0.02, 0.95):
            return False
    return True


def _letters(words: bytes, encoding: str) -> Counter[str]:
    """The letters beyond ASCII. Short words with a symbol are left out, as £ and m³ would pass for Polish."""
    kept = (word for word in words.split() if len(word) > 2 or not _SYMBOL_BYTE.search(word))
    text = b"".join(kept).decode(encoding, "replace")
    return Counter(letter for letter in text if letter >= "À" and letter.isalpha())


def _alphabet_fits(letters: Counter[str], encoding: str) -> Iterator[float]:
    """For each language of the encoding, the share of the letters that it accounts for."""
    for alphabet in _ALPHABETS[encoding]:
        known = sum(count for letter, count in letters.items() if letter in alphabet or letter.lower() in alphabet)
        yield known / max(1, letters.total())


def likeliest_encoding(data: bytes) -> str | None:
    """A guess to offer the user. It is too often wrong on short text to act upon."""
    from charset_normalizer import from_bytes

    lines = b"\n".join(line for line in data.splitlines() if not line.isascii())
    best = from_bytes(lines[:_SAMPLE_BYTES]).best()
    return best.encoding if best else None

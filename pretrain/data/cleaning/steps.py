"""Each piece of the corpus is filtered and signed, and once the copies are known, written out."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from json import loads
from pathlib import Path
from typing import Any

from pretrain import files
from pretrain.data.cleaning import decontamination, filters
from pretrain.data.cleaning.copies import Copies
from pretrain.data.cleaning.flags import LANGUAGE, TEST_DATA, WEB_JUNK, CleaningFlags
from pretrain.data.cleaning.redaction import redacted
from pretrain.data.reading.cleaned import REMOVED
from pretrain.data.reading.formats.compression import zstd
from pretrain.data.workers.pieces import as_line, lines_of, pieces_in, texts_of

EXAMPLES, _EXAMPLE_CHARACTERS = 3, 160
Verdict = tuple[str, str]  # the reason, and a detail


@dataclass(frozen=True)
class Steps:
    flags: CleaningFlags
    output: Path
    folder: Path  # for what is only needed until the end

    @property
    def copies(self) -> Copies:
        return Copies(self.folder, self.flags.similarity)

    def judge(self, number: int) -> None:
        """Only what passes the filters is signed, so that no document goes as the copy of one that is junk."""
        verdicts: dict[int, Verdict] = {}

        def passing() -> Iterator[tuple[int, str]]:
            with _writing(self.folder / f"redacted{number}.zst") as redacted_texts:
                for index, text in enumerate(texts_of(pieces_in(self.folder)[number].path)):
                    verdict = self._verdict(text)
                    if self.flags.redact:
                        redacted_texts.write(as_line(text := redacted(text)))
                    if verdict:
                        verdicts[index] = verdict
                    else:
                        yield index, text

        self.copies.sign(number, passing())
        files.write_json(self.folder / f"verdicts{number}.json", list(verdicts.items()))

    def _verdict(self, text: str) -> Verdict | None:
        flags = self.flags
        if flags.decontaminate and (shared := decontamination.shared_words(text, self.folder)):
            return TEST_DATA, "shares words with the test data" if flags.redact else f"shares: {shared}"
        language = filters.language_of(text) if flags.language or flags.filters else ""
        if flags.language and language not in flags.languages:
            return LANGUAGE, language
        rule = filters.broken_web_rule(text, language) if flags.filters else None
        return (WEB_JUNK, rule) if rule else None

    def write(self, number: int) -> dict[str, Any]:
        """Write the piece's shard and its removed documents. Return their counts, and examples of each reason."""
        pieces = pieces_in(self.folder)
        piece, verdicts = pieces[number], dict(files.read_json(self.folder / f"verdicts{number}.json"))
        for index, (reason, other, earlier) in self.copies.found_in(number).items():
            verdicts[index] = reason, f"of {pieces[other].split} document {pieces[other].first + earlier}"
        name = f"{piece.split}-{sum(x.split == piece.split for x in pieces[:number]):05d}.jsonl.zst"
        examples: dict[str, list[str]] = {}
        with ExitStack() as opened:  # an empty file is no data, so none is made
            kept: Any = len(verdicts) < piece.documents and opened.enter_context(_writing(self.output / name))
            removed: Any = verdicts and opened.enter_context(_writing(self.output / REMOVED / name))
            lines = lines_of(self.folder / f"redacted{number}.zst" if self.flags.redact else piece.path)
            for index, line in enumerate(lines):
                if index not in verdicts:
                    kept.write(line)
                    continue
                text, (reason, detail) = loads(line)["text"], verdicts[index]
                removed.write(as_line(text, reason=reason, detail=detail, document=piece.first + index))
                if len(examples.setdefault(reason, [])) < EXAMPLES:
                    examples[reason].append(f"({detail}) {text[:_EXAMPLE_CHARACTERS]}")
        counts = Counter(reason for reason, _ in verdicts.values())
        return {"split": piece.split, "documents": piece.documents, "removed": counts, "examples": examples}


@contextmanager
def _writing(path: Path) -> Iterator[Any]:
    with files.replacing_file(path) as file, zstd.open(file, "wb") as compressed:
        yield compressed

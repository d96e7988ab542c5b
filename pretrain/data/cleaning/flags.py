"""These flags choose the steps of cleaning. By default it removes copies, and nothing else."""

from dataclasses import dataclass
from typing import Literal

from pretrain.config.spec import Range, flag

REASONS = EXACT_COPY, NEAR_COPY, TEST_DATA, LANGUAGE, WEB_JUNK = (
    "exact_copy",
    "near_copy",
    "test_data",
    "language",
    "web_junk",
)


@dataclass(frozen=True)
class CleaningFlags:
    """Cleaning"""

    similarity: float | None = flag(
        0.8,
        "Remove near copies with this Jaccard similarity of word 5-grams; none keeps them.",
        Range(lambda x: 0.5 <= x <= 1, "from 0.5 to 1, or none"),
    )
    decontaminate: str | None = flag(
        None, "Remove what overlaps this test data or suite; separate several with commas."
    )
    language: str | None = flag(None, "Keep only these languages, such as en,de.")
    filters: Literal["web"] | None = flag(None, "Remove junk by the Gopher and FineWeb rules.")
    redact: bool = flag(False, "Replace e-mail and IP addresses.")

    @property
    def languages(self) -> list[str]:
        return [code.strip().lower() for code in self.language.split(",")] if self.language else []

    @property
    def reasons(self) -> list[str]:
        switches = (True, self.similarity, self.decontaminate, self.language, self.filters)
        return [reason for reason, is_on in zip(REASONS, switches, strict=True) if is_on]

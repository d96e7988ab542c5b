"""Pairs that are judged not to match become hard negatives, which never cross between training and validation."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace
from itertools import compress

from loguru import logger

from pretrain.data.labelled.cells import truth_value, whole_number
from pretrain.data.labelled.held_out import text_key
from pretrain.data.labelled.items import Item

_NEGATIVES_FOR_ALL = 8  # an anchor with more of them deals them out among its positives


def with_judged_negatives(items: list[Item]) -> tuple[list[Item], list[str]]:
    """Give each match its anchor's non-matches. Also return the places of those whose anchor has no match."""
    positives: dict[str, list[Item]] = defaultdict(list)
    negatives: dict[str, dict[str, str]] = defaultdict(dict)
    for item in items:
        if not item.labels or truth_value(item.labels[0]) or (whole_number(item.labels[0]) or 0) > 0:
            positives[item.texts[0]].append(item)
        else:
            negatives[item.texts[0]][item.texts[1]] = item.place
    if unused := [place for anchor, own in negatives.items() if anchor not in positives for place in own.values()]:
        logger.info(f"Skipped {len(unused):,} non-match(es) whose anchor has no match; the first is {unused[0]}")
    matches = []
    for anchor, own in positives.items():
        # Judges disagree at times, and a corpus may hold one passage twice. A match is never its own negative.
        matching = {item.texts[1:2] for item in own}
        others = [text for text in negatives.get(anchor, ()) if (text,) not in matching]
        for number, item in enumerate(own):
            dealt = others if len(others) <= _NEGATIVES_FOR_ALL else others[number % len(others) :: len(own)]
            matches.append(item if item.values else Item(item.place, (*item.texts, *dealt)))
    return matches, unused


def without_negatives(items: list[Item], keys: Container[int]) -> list[Item]:
    """Drop the negatives that have one of these `text_key`s, and their scores."""

    def without(item: Item) -> Item:
        is_kept = [place < 2 or text_key(text) not in keys for place, text in enumerate(item.texts)]
        texts, values = compress(item.texts, is_kept), compress(item.values, is_kept[1:])
        return replace(item, texts=tuple(texts), values=tuple(values))

    return [without(item) if len(item.texts) > 2 else item for item in items]

"""A share of the rows is held out by groups, so that no query, anchor or passage is on both sides."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import xxhash
from loguru import logger

from pretrain import files
from pretrain.errors import UsageError

if TYPE_CHECKING:
    from pretrain.data.labelled.items import Item

# A text in more rows than both of these is a topic or a template, as in stance data, and links no rows.
_TOPIC_SHARE, _TOPIC_ROWS = 0.25, 50


def hold_out(
    items: list["Item"],
    fraction: float,
    by_label: bool = True,
    linking_texts: Callable[["Item"], Sequence[str]] | None = None,
    fewest_groups: int = 1,
) -> tuple[list["Item"], list["Item"]]:
    """Make a stratified split, whatever the seed. Without `linking_texts`, only copies of a row stay together.

    Rows that share a text form a group. Where most rows are in large groups, whole queries are held out instead,
    and the rows that would put a passage on both sides are left out.
    """
    wanted = max(1, round(fraction * len(items)))
    if linking_texts is None:
        links: list[tuple[int, ...]] = [()] * len(items)
        held = _stratified(items, _grouped([item.texts for item in items]), wanted, by_label, fewest_groups)
    else:
        for fewest_topic_rows in (_TOPIC_ROWS, 1):  # in little data, a text is a topic only if nothing else works
            links = _links([linking_texts(item) for item in items], fewest_topic_rows)
            if held := _by_groups(items, links, wanted, by_label, fewest_groups):
                break
    rows, taken = set(held), {text for row in held for text in links[row]}
    training = [item for row, item in enumerate(items) if row not in rows and taken.isdisjoint(links[row])]
    if not (held and training):
        raise UsageError(
            "No row can be held out, since each is the last with its label or shares a text with most others; give "
            "--validation_dataset"
        )
    if between := len(items) - len(training) - len(held):
        logger.info(f"Left out {between:,} row(s) that share a text with held-out rows; --validation_dataset keeps all")
    return training, [items[row] for row in sorted(held)]


def text_key(text: str) -> int:
    """Texts that differ only in case or spacing are the same to most tokenizers."""
    return xxhash.xxh3_64_intdigest(" ".join(text.casefold().split()).encode())


def _by_groups(
    items: list["Item"], links: list[tuple[int, ...]], wanted: int, by_label: bool, fewest: int
) -> list[int]:
    small = [group for group in _grouped(_components(links)) if len(group) <= max(1, wanted / 4)]
    if 2 * sum(map(len, small)) >= len(items) and (held := _stratified(items, small, wanted, by_label, fewest)):
        return held
    queries = _grouped([own[:1] for own in links])
    return _apart(links, _stratified(items, queries, wanted, by_label, fewest), fewest)


def _links(texts: list[Sequence[str]], fewest_topic_rows: int) -> list[tuple[int, ...]]:
    keys = [tuple(text_key(text) for text in own if text.strip()) for own in texts]
    counts, most = Counter(key for own in keys for key in set(own)), max(fewest_topic_rows, _TOPIC_SHARE * len(keys))
    return [tuple(key for key in own if counts[key] <= most) or (hash(own),) for own in keys]


def _components(links: list[tuple[int, ...]]) -> Sequence[Hashable]:
    """Name each row's connected component, in the graph whose edges join the texts of a row."""
    if all(len(own) == 1 for own in links):
        return links
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    nodes: dict[int, int] = {}
    ends = np.array([[nodes.setdefault(key, len(nodes)) for key in (own[0], own[-1])] for own in links])
    graph = coo_array((np.ones(len(ends), bool), tuple(ends.T)), (len(nodes),) * 2)
    return connected_components(graph, directed=False)[1][ends[:, 0]].tolist()


def _grouped(keys: Sequence[Hashable]) -> list[list[int]]:
    groups = defaultdict(list)
    for row, key in enumerate(keys):
        groups[key].append(row)
    return list(groups.values())


def _stratified(items: list["Item"], groups: list[list[int]], wanted: int, by_label: bool, fewest: int) -> list[int]:
    """Take groups evenly from each label, in the order of their hashes. No label leaves training."""

    def labels_of(row: int) -> tuple[str, ...]:
        return items[row].labels if by_label and items[row].labels else ("",)

    left = Counter(label for row in range(len(items)) for label in labels_of(row))
    by_texts = {items[group[0]].texts: group for group in groups}
    strata = defaultdict(list)
    for texts in sorted(by_texts, key=files.digest):
        strata[min(labels_of(by_texts[texts][0]), key=left.__getitem__)].append(texts)
    spread = sorted(((n + 0.5) / len(stratum), x) for stratum in strata.values() for n, x in enumerate(stratum))
    held: list[int] = []
    for _, texts in spread:
        if len(held) >= wanted and fewest <= 0:
            break
        taken = Counter(label for row in by_texts[texts] for label in labels_of(row))
        if all(left[label] > count for label, count in taken.items()):
            left.subtract(taken)
            held += by_texts[texts]
            fewest -= 1
    return held


def _apart(links: list[tuple[int, ...]], drawn: list[int], fewest: int) -> list[int]:
    """Keep the drawn rows that share no text with the rest, and if they are few, those that cost it the fewest rows."""
    rows = set(drawn)
    cost = Counter(text for row, own in enumerate(links) if row not in rows for text in own)
    held: list[int] = []
    queries: set[int] = set()
    budget = len(links) / 4  # the most rows that training may lose
    for row in sorted(drawn, key=lambda row: sum(cost[text] for text in links[row])):
        price = sum(cost[text] for text in links[row])
        is_needed = len(held) < math.ceil(len(drawn) / 2) or (len(queries) < fewest and links[row][0] not in queries)
        if not price or (is_needed and price <= budget):
            held.append(row)
            queries.add(links[row][0])
            budget -= price
            for text in links[row]:
                del cost[text]
    return held

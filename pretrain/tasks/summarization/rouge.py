"""ROUGE (Lin, 2004) comes from the rouge-score library, with a tokenizer that reads any script."""

from collections import Counter
from collections.abc import Sequence
from operator import itemgetter
from statistics import fmean
from types import SimpleNamespace

from pretrain.data.labelled.summaries import split_sentences
from pretrain.data.stemming import stems

ROUGES = ("rouge1", "rouge2", "rougeL", "rougeLsum")

NGrams = Counter[tuple[str, ...]]
References = str | Sequence[str]  # of one document


def ngrams(tokens: Sequence[str], size: int) -> NGrams:
    return Counter(zip(*(tokens[start:] for start in range(size)), strict=False))


def rouge_scores(references: Sequence[References], summaries: Sequence[str]) -> dict[str, float]:
    """Return the mean over the documents of each F-measure, which is the best over a document's references."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(ROUGES, tokenizer=SimpleNamespace(tokenize=stems))
    pairs = zip(references, summaries, strict=True)
    scores = [scorer.score_multi(list(map(_by_line, _listed(own))), _by_line(summary)) for own, summary in pairs]
    return {name: fmean(score[name].fmeasure for score in scores) for name in ROUGES}


def greedy_oracle(sentences: Sequence[str], references: References, most: int) -> list[int]:
    """Return the extract of the reference that the sentences match best."""
    return max((_greedy_extract(sentences, summary, most) for summary in _listed(references)), key=itemgetter(0))[1]


def _by_line(text: str) -> str:
    """ROUGE-Lsum takes each line for a sentence."""
    return "\n".join(split_sentences(text))


def _listed(references: References) -> Sequence[str]:
    return [references] if isinstance(references, str) else references


def _greedy_extract(sentences: Sequence[str], summary: str, most: int) -> tuple[float, list[int]]:
    """Add the sentence that most raises ROUGE-1 plus ROUGE-2, while one does (Nallapati et al., 2017)."""
    tokens = map(stems, (summary, *sentences))
    wanted, *offered = ((ngrams(x, 1), ngrams(x, 2)) for x in tokens)
    chosen: list[int] = []
    held: tuple[NGrams, ...] = (Counter(), Counter())

    def score_with(number: int) -> float:
        return sum(_f_measure(x + more, goal) for x, more, goal in zip(held, offered[number], wanted, strict=True))

    best = 0.0
    while len(chosen) < min(most, len(sentences)):
        scores = {number: score_with(number) for number in range(len(sentences)) if number not in chosen}
        number = max(scores, key=scores.__getitem__)
        if scores[number] <= best:
            break
        best, held = scores[number], tuple(x + more for x, more in zip(held, offered[number], strict=True))
        chosen.append(number)
    return best, sorted(chosen)


def _f_measure(found: NGrams, wanted: NGrams) -> float:
    return 2 * (found & wanted).total() / (found.total() + wanted.total() or 1)

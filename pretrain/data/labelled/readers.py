"""Each fine-tuning task has a reader here, so that its data can be looked at without importing torch."""

from pretrain.data.labelled.choices import ChoiceReader
from pretrain.data.labelled.classes import ClassReader
from pretrain.data.labelled.items import ItemReader
from pretrain.data.labelled.label_sets import LabelSetReader
from pretrain.data.labelled.pairs import PairReader
from pretrain.data.labelled.questions import QuestionReader
from pretrain.data.labelled.rankings import RankingReader
from pretrain.data.labelled.scores import ScoreReader
from pretrain.data.labelled.sentences import SentenceReader
from pretrain.data.labelled.summaries import SummaryReader

READERS: dict[str, type[ItemReader]] = {
    "classification": ClassReader,
    "multilabel": LabelSetReader,
    "regression": ScoreReader,
    "tagging": SentenceReader,
    "embedding": PairReader,
    "reranking": RankingReader,
    "question_answering": QuestionReader,
    "multiple_choice": ChoiceReader,
    "extractive_summary": SummaryReader,
    "abstractive_summary": SummaryReader,
}

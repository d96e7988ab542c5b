"""From the name of a data set to its documents. Nothing here imports torch or transformers."""

from pretrain.data.reading.corpus import Corpus, open_corpus, open_validation
from pretrain.data.reading.options import ReadOptions, ReadReport
from pretrain.data.reading.rows import Columns, Row
from pretrain.data.reading.source import Source

__all__ = ["Columns", "Corpus", "ReadOptions", "ReadReport", "Row", "Source", "open_corpus", "open_validation"]

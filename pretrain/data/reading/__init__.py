"""This package reads a data set's documents, given its name. It imports neither torch nor transformers."""

from pretrain.data.reading.corpus import Corpus, open_corpus, open_test_splits, open_validation
from pretrain.data.reading.options import ReadOptions, ReadReport
from pretrain.data.reading.source import Row, Source
from pretrain.data.reading.text_column import Columns

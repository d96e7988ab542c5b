import pytest

from pretrain.data.reading import ReadOptions, open_corpus
from pretrain.data.tokenization import train_tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    return train_tokenizer(list(open_corpus("sample", None, ReadOptions()).train.documents())[:200], "bpe", 300)

import pytest

from pretrain.data.reading import ReadOptions, open_corpus
from pretrain.errors import UsageError


@pytest.fixture(scope="session")
def read():
    def read(path, config=None, report=None, **options):
        return list(open_corpus(str(path), config, ReadOptions(**options)).train.documents(report))

    return read


@pytest.fixture
def refusal(read):
    """The message with which reading fails."""

    def refusal(*arguments, **options):
        with pytest.raises(UsageError) as caught:
            read(*arguments, **options)
        return str(caught.value)

    return refusal

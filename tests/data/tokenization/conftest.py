import functools
import random
from pydoc_data.topics import topics

import pytest

from pretrain.data.tokenization import train_tokenizer

ENGLISH = [line.strip() for name in sorted(topics) for line in topics[name].splitlines() if line.strip()][:1500]
OTHER = [
    "Où est le café ? L'élève naïf mange à côté.",
    "我喜欢猫，他们喜欢狗。",
    "ภาษาไทยไม่มีช่องว่าง",
    "ねこがすきです",
] * 20


@pytest.fixture(scope="session")
def corpus():
    return ENGLISH + OTHER


@pytest.fixture(scope="session")
def chinese_lines():
    draw = random.Random(0)
    characters = [chr(0x4E00 + index) for index in range(1500)]
    weights = [1 / (rank + 3) for rank in range(len(characters))]
    return ["".join(draw.choices(characters, weights, k=30)) + "。" for _ in range(600)]


@pytest.fixture(scope="session")
def trained(corpus):
    """Shared between tests: copy one before changing it."""
    return functools.cache(lambda kind: train_tokenizer(corpus, kind, 700))


@pytest.fixture(params=["bpe", "wordpiece", "unigram"])
def kind(request):
    return request.param


@pytest.fixture
def tokenizer(trained, kind):
    return trained(kind)


@pytest.fixture
def python_tokenizer(trained, tmp_path):
    from transformers import BertTokenizerLegacy

    (vocabulary,) = trained("wordpiece").backend_tokenizer.model.save(str(tmp_path))
    return BertTokenizerLegacy(vocabulary, do_lower_case=False)

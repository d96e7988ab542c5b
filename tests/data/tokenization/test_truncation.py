"""A text that is cut before it is tokenised gives the ids that the whole text gives."""

import copy
import random
from types import SimpleNamespace

import pytest

from pretrain.data.labelled.contrastive import ContrastiveEncoder
from pretrain.data.labelled.examples import TextEncoder
from pretrain.data.labelled.items import Item
from pretrain.data.tokenization import shortened, shortened_input
from pretrain.experiment import layout
from pretrain.tasks.summarization.examples import SentenceEncoder, SummaryEncoder


@pytest.fixture(scope="module")
def long_texts(corpus, chinese_lines):
    prose, draw = " ".join(corpus), random.Random(0)
    letters = "".join(draw.choices("abcdefgh", k=6000))
    return [prose[:5500], prose[500:5000], "".join(chinese_lines[:150]), f"{letters} the", " " * 5000 + prose[:3000]]


@pytest.mark.parametrize("side", ["right", pytest.param("left", marks=pytest.mark.full)])
def test_texts_and_pairs_keep_their_ids(tokenizer, long_texts, side):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.truncation_side = side
    first, second = long_texts[:2]
    pairs = [(first, second), (second, first), (first, first), ("a cat", first), (first, second[:900])]
    for texts in [*zip(long_texts), *pairs, (second[:300], long_texts[2])]:
        for length in (127, 128):
            parts = shortened_input(tokenizer, texts, length)
            assert tokenizer(*parts, truncation=True, max_length=length) == tokenizer(
                *texts, truncation=True, max_length=length
            )
    assert len(shortened(tokenizer, first, 16)) < 2500


@pytest.mark.parametrize("encoder_class", [TextEncoder, ContrastiveEncoder, SentenceEncoder, SummaryEncoder])
def test_no_encoder_hands_the_tokenizer_a_whole_long_text(trained, long_texts, encoder_class, monkeypatch):
    tokenizer, sizes = trained("bpe"), []
    inputs = {"max_summary_length": 8, "start_token_id": 0, "end_token_id": 2, "decoder": "new"}
    config = SimpleNamespace(is_encoder_decoder=False, model_type="bert", **{layout.INPUTS: inputs})
    call = type(tokenizer).__call__

    def measured(self, *columns, **options):
        sizes.extend(len(text) for column in columns for text in ([column] if isinstance(column, str) else column))
        return call(self, *columns, **options)

    def encoded(text):
        encoder = encoder_class(tokenizer, config, 32)
        examples = encoder.encode([Item("line 1", ("a cat", text), (text,), raw_text=text)])
        batch = examples.batch(examples.groups(10**6)[0])
        return batch.ids.tolist(), batch.targets.tobytes(), encoder.truncation_counts()

    monkeypatch.setattr(type(tokenizer), "__call__", measured)
    assert encoded(long_texts[0] * 100) == encoded(long_texts[0][:600])
    assert max(sizes) < 3000

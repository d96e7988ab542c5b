import sys

import pytest
import torch
import transformers

import pretrain
from pretrain.data.reading import ReadOptions, open_corpus
from pretrain.data.tokenization import train_tokenizer
from tests import jobs

TEXT = "The value of an object is not the name of its class. " * 4


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer(list(open_corpus("sample", None, ReadOptions()).train.documents())[:200], "bpe", 400)


def test_importing_the_package_loads_nothing_heavy():
    script = (
        "import sys, pretrain, pretrain.train; print({'torch', 'numpy', 'transformers', 'loguru'} & set(sys.modules))"
    )
    assert jobs.run([sys.executable, "-c", script]).stdout.strip() == "set()"


def test_masking_function(tokenizer):
    original = tokenizer(TEXT, truncation=True, max_length=22)["input_ids"]
    ids, labels = pretrain.masking_function(TEXT, tokenizer, 0.25, 0, 0, 22, seed=1)
    chosen = [place for place, label in enumerate(labels) if label != tokenizer.pad_token_id]
    assert len(chosen) == 5 and [labels[x] for x in chosen] == [original[x] for x in chosen]
    assert ids == [tokenizer.mask_token_id if place in chosen else token for place, token in enumerate(original)]
    assert pretrain.masking_function(TEXT, tokenizer, 0.25, 0, 0, 22, seed=1) == (ids, labels)
    assert len({tuple(pretrain.masking_function(TEXT, tokenizer, 0.25, 0, 0, 22)[0]) for _ in range(5)}) > 1
    assert pretrain.masking_function("", tokenizer, 0.15, 0.1, 0.1, 8) == (tokenizer("")["input_ids"], [1, 1])
    with pytest.raises(pretrain.UsageError, match="more than 1"):
        pretrain.masking_function(TEXT, tokenizer, 0.15, 0.6, 0.6, 22)


def test_collate_function():
    batch = pretrain.collate_function([([5, 6, 7], [1, 9, 1]), ([8], [4])], pad_token_id=1)
    assert {name: x.tolist() for name, x in batch.items()} == {
        "src_tokens": [[5, 6, 7], [8, 1, 1]],
        "tgt_tokens": [[1, 9, 1], [4, 1, 1]],
        "attention_mask": [[1, 1, 1], [1, 0, 0]],
    }


def test_the_iterator_goes_on_past_an_epoch_with_new_masks(tokenizer, tmp_path):
    (tmp_path / "one.txt").write_text(TEXT)
    batches = pretrain.create_data_iterator(0.3, 0.1, 0.1, 1, tokenizer=tokenizer, dataset=tmp_path / "one.txt")
    assert isinstance(batches, pretrain.InfiniteIterator)
    assert len({tuple(next(batches)["src_tokens"][0].tolist()) for _ in range(4)}) == 4


def test_the_model_equals_the_stock_class_and_saves_as_one(tokenizer, tmp_path):
    model = pretrain.create_model(num_layers=2, num_heads=2, ff_dim=32, h_dim=16, dropout=0.0)
    model.save_pretrained(tmp_path)
    stock = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path)
    batch = next(pretrain.create_data_iterator(0.15, 0.1, 0.1, 4, 64, tokenizer, dataset="sample"))
    labels = batch["tgt_tokens"].masked_fill(batch["tgt_tokens"] == 1, -100)
    losses = model(**batch), stock(batch["src_tokens"], batch["attention_mask"], labels=labels).loss
    torch.testing.assert_close(*losses, atol=1e-5, rtol=0)
    sum(losses).backward()
    torch.testing.assert_close(
        *({n: x.grad for n, x in m.named_parameters()} for m in (model, stock)), atol=1e-5, rtol=0
    )
    assert isinstance(model, pretrain.RobertaMLMModel) and stock.config.vocab_size == 50265

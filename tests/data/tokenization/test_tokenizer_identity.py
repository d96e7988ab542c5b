import copy
import json

import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers

from pretrain.data.tokenization import Vocabulary, first_changed_token, load_tokenizer, tokenizer_fingerprint


def small(vocab, merges=(), **specials):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(vocab, list(merges))), **specials)


def test_fingerprint_survives_use_saving_and_loading(tokenizer, python_tokenizer, tmp_path):
    for name, each in [("rust", copy.deepcopy(tokenizer)), ("python", python_tokenizer)]:
        each.add_tokens(["quokka"])
        before = tokenizer_fingerprint(each)
        each(["a", "b c"], truncation=True, padding=True, max_length=4)
        each.model_max_length = 64
        each.save_pretrained(tmp_path / name)
        assert tokenizer_fingerprint(each) == tokenizer_fingerprint(load_tokenizer(str(tmp_path / name))) == before


def test_fingerprint_sees_every_difference():
    vocab = {"a": 0, "b": 1, "ab": 2, "ba": 3}
    lowered, grown = small(vocab), small(vocab)
    lowered.backend_tokenizer.normalizer = normalizers.Lowercase()
    grown.add_tokens(["c"])
    variants = [
        small(vocab),
        small(vocab | {"a": 1, "b": 0}),
        small(vocab, [("a", "b"), ("b", "a")]),
        small(vocab, [("b", "a"), ("a", "b")]),
        small(vocab, pad_token="ab", mask_token="ba"),
        small(vocab, pad_token="ba", mask_token="ab"),
        lowered,
        grown,
    ]
    assert len(set(map(tokenizer_fingerprint, variants))) == len(variants)


def test_first_changed_token():
    original = small({"a": 0, "b": 1, "c": 2})
    assert first_changed_token(original, small({"a": 0, "b": 1, "c": 2, "d": 3})) is None
    assert first_changed_token(original, small({"a": 0, "c": 1, "b": 2})) == "b"
    assert first_changed_token(original, small({"a": 0, "b": 1})) == "c"


def test_vocabulary_follows_added_tokens(trained):
    tokenizer = copy.deepcopy(trained("bpe"))
    assert Vocabulary.of(tokenizer).size == 700
    tokenizer.add_tokens(["quokka"])
    tokenizer.add_tokens(["<doc>"], special_tokens=True)
    vocabulary = Vocabulary.of(tokenizer)
    assert vocabulary.size == 702
    assert vocabulary.ordinary_ids.tolist() == list(range(5, 701))
    assert vocabulary.ordinary_ids.dtype == np.int64


def test_vocabulary_with_gaps_and_only_an_end_token():
    vocabulary = Vocabulary.of(small({"a": 0, "<end>": 1, "b": 4}, eos_token="<end>"))
    assert vocabulary.is_ordinary.tolist() == [True, False, False, False, True]
    assert (vocabulary.prefix, vocabulary.suffix, vocabulary.start_id, vocabulary.separator_id) == ((), (), 1, 1)
    assert (vocabulary.pad_id, vocabulary.mask_id, vocabulary.unknown_id) == (None, None, None)


@pytest.mark.parametrize("score", [-9.123456789012345, -0.1 - 0.2])
def test_fingerprint_ignores_the_last_bit_of_a_unigram_score(score, tmp_path):
    fingerprints = set()
    for nudged in (score, np.nextafter(score, 0)):
        state = json.loads(Tokenizer(models.Unigram([("<unk>", 0.0), ("a", nudged), ("b", -1.0)], 0)).to_str())
        (tmp_path / "tokenizer.json").write_text(json.dumps(state))
        fingerprints.add(tokenizer_fingerprint(load_tokenizer(str(tmp_path))))
    assert len(fingerprints) == 1


def test_fingerprint_sees_a_python_tokenizers_vocabulary(tmp_path):
    from transformers import EsmTokenizer

    fingerprints = set()
    for letters in ("A\nL", "L\nA"):
        (tmp_path / "vocab.txt").write_text(f"<cls>\n<pad>\n<eos>\n<unk>\n<mask>\n{letters}")
        fingerprints.add(tokenizer_fingerprint(EsmTokenizer(str(tmp_path / "vocab.txt"))))
    assert len(fingerprints) == 2

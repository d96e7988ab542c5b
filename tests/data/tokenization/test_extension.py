"""Adding tokens to a tokenizer, and spelling one tokenizer's tokens in another's."""

import copy

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from pretrain import UsageError
from pretrain.data.tokenization import BatchTokenizer, extend_tokenizer, first_changed_token, load_tokenizer, spellings

TERMS = ["phosphorylation of the kinase", "the mitochondrial membrane", "a kinase in the hippocampus"]
FIELD = TERMS * 30


def pieces(tokenizer, text):
    return tokenizer.convert_ids_to_tokens(BatchTokenizer(tokenizer)([text]).ids.tolist())


def test_new_tokens_shorten_the_corpus_and_lengthen_no_other_text(tokenizer, corpus, tmp_path):
    extend_tokenizer(tokenizer, corpus[::10] + FIELD, 40).save_pretrained(tmp_path)
    extended = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert first_changed_token(tokenizer, extended) is None and len(extended) == len(tokenizer) + 40
    assert extended.get_added_vocab() == tokenizer.get_added_vocab()
    assert len(pieces(extended, TERMS[0])) == 4 < len(pieces(tokenizer, TERMS[0])) / 2
    before, after = (BatchTokenizer(x)(corpus[::10] + FIELD).lengths for x in (tokenizer, extended))
    assert (after <= before).all()
    # An added token of transformers would match inside this word too.
    assert not any("kinase" in piece for piece in pieces(extended, "the urokinase"))
    assert extended.decode(extended.encode(TERMS[1]), skip_special_tokens=True).strip() == TERMS[1]


def test_the_same_text_gives_the_same_tokens_and_old_added_ones_keep_their_ids(tokenizer):
    own = copy.deepcopy(tokenizer)
    own.add_tokens(["membrane"])
    own.add_special_tokens({"extra_special_tokens": ["<gene>"]})
    first, second = (extend_tokenizer(own, FIELD, 9) for _ in range(2))
    assert first.get_vocab() == second.get_vocab() and first_changed_token(own, first) is None
    assert sorted(first.get_vocab().values()) == list(range(len(first))) and len(first) > len(own)
    assert "membrane" in pieces(first, TERMS[1]) and "<gene>" not in pieces(first, "a <gene> here")


def test_a_small_corpus_gives_fewer_tokens(tokenizer, log):
    assert len(tokenizer) < len(extend_tokenizer(tokenizer, FIELD, 10**9)) < len(tokenizer) + 200
    assert "fewer than --add_tokens" in log[-1]
    assert len(extend_tokenizer(tokenizer, ["a"], 5)) == len(tokenizer)


def test_a_tokenizer_written_in_python_is_refused(python_tokenizer):
    with pytest.raises(UsageError, match="--new_tokenizer instead"):
        extend_tokenizer(python_tokenizer, FIELD, 5)


@pytest.mark.parametrize("new_kind", ["bpe", "wordpiece", "unigram"])
def test_tokens_are_spelt_across_kinds_and_special_ones_go_by_role(tokenizer, trained, new_kind):
    new = extend_tokenizer(trained(new_kind), FIELD, 40)
    spelt = spellings(tokenizer, new)
    for role in ("mask", "pad", "unk", "cls", "sep"):
        assert spelt[getattr(new, f"{role}_token_id")] == [getattr(tokenizer, f"{role}_token_id")]
    # Whole words, known to both or to the new one alone, and punctuation that follows a word.
    for text in ("a the", "a kinase", "a)"):
        (_, new_id), (_, *old_ids) = (x.encode(text, add_special_tokens=False) for x in (new, tokenizer))
        assert spelt[new_id] == old_ids, text
    ending = new.convert_tokens_to_ids("##s" if new_kind == "wordpiece" else "s")
    assert tokenizer.convert_tokens_to_string(["a", *tokenizer.convert_ids_to_tokens(spelt[ending])]) == "as"


def test_parts_of_a_character_are_spelt_in_bytes(trained, chinese_lines):
    old = trained("bpe")
    new = extend_tokenizer(old, chinese_lines[:50], 30)
    spelt, added = spellings(old, new), range(len(old), len(new))
    assert any("\ufffd" in new.decode([id_]) for id_ in added)
    for id_ in added:
        assert "".join(old.convert_ids_to_tokens(spelt[id_])) == new.convert_ids_to_tokens(id_)


def test_a_tokenizer_written_in_python_is_spelt_like_its_twin(python_tokenizer, trained):
    twin = trained("wordpiece")
    ids = twin.encode("the value of the objects")
    assert [spellings(python_tokenizer, twin)[id_] for id_ in ids] == [[id_] for id_ in ids]


@pytest.mark.hub
@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["distilbert/distilroberta-base", "distilbert/distilbert-base-uncased", "answerdotai/ModernBERT-base"]
)
def test_a_published_tokenizer_keeps_its_class_and_ids(name, corpus):
    old = load_tokenizer(name)
    new = extend_tokenizer(old, corpus + FIELD, 100)
    assert type(new) is type(old) and first_changed_token(old, new) is None and len(new) == len(old) + 100
    before, after = (BatchTokenizer(x)(corpus + FIELD).lengths for x in (old, new))
    assert (after <= before).all() and after.sum() < before.sum()
    spelt = spellings(old, new)
    assert all(spelt[id_] == [id_] for id_ in range(len(old)))
    for id_ in range(len(old), len(new)):
        if id_ in spelt:
            assert len(spelt[id_]) > 1
        else:  # it holds a character that the old vocabulary lacks
            assert old.unk_token in old.tokenize(new.convert_ids_to_tokens(id_).removeprefix("##"))


GREEK = ["η γάτα τρώει ψάρι", "the ψ of a kinase 龘", "ψάρι ψάρι ☃"] * 5


def unknowns(tokenizer, texts):
    return int((BatchTokenizer(tokenizer)(texts).ids == tokenizer.unk_token_id).sum())


def character_bpe(corpus, **affixes):
    backend = Tokenizer(models.BPE(unk_token="<unk>", **affixes))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=500, special_tokens=["<unk>"], **affixes))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>")


@pytest.mark.parametrize("kind", ["wordpiece", "unigram", "characters", "characters with ends"])
def test_unknown_characters_are_added_first(trained, corpus, kind):
    affixes = {"end_of_word_suffix": "</w>"} if kind.endswith("ends") else {}
    old = character_bpe(corpus, **affixes) if kind.startswith("characters") else trained(kind)
    new = extend_tokenizer(old, FIELD * 9 + GREEK, 40)
    assert unknowns(old, GREEK) >= 35 and unknowns(new, [*GREEK, "άψ γτη"]) == 0
    assert len(new) == len(old) + 40 and first_changed_token(old, new) is None
    assert len(pieces(new, TERMS[0])) < len(pieces(old, TERMS[0]))
    (only,) = extend_tokenizer(old, FIELD * 9 + GREEK + ["ψ"] * 99, 1).get_vocab().keys() - old.get_vocab().keys()
    assert only.removesuffix("</w>") == "ψ"

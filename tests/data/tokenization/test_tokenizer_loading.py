import io
import json

import pytest
import sentencepiece

from pretrain.data.tokenization import BatchTokenizer, Vocabulary, load_tokenizer, tokenizer_fingerprint
from pretrain.errors import UsageError

BERT_SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def load_files(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_tokenizer(str(folder))


def survives_saving(tokenizer, folder):
    tokenizer.save_pretrained(folder / "saved")
    return tokenizer_fingerprint(load_tokenizer(str(folder / "saved"))) == tokenizer_fingerprint(tokenizer)


@pytest.mark.parametrize("config", [{}, {"config.json": '{"model_type": "roberta"}'}])
@pytest.mark.parametrize(
    ("tokens", "expected"),
    [(["cafe"], "cafe"), (["cafe", "café"], "café"), (["cafe", "Cafe"], "Cafe"), (["cafe", "Café"], "Café")],
)
def test_vocab_txt_decides_casing_and_accents(tmp_path, tokens, expected, config):
    tokenizer = load_files(tmp_path, {"vocab.txt": "\n".join([*BERT_SPECIALS, *tokens]), **config})
    assert tokenizer.convert_ids_to_tokens(tokenizer("Café").input_ids) == ["[CLS]", expected, "[SEP]"]
    assert survives_saving(tokenizer, tmp_path)


def test_stated_casing_wins(tmp_path):
    files = {"vocab.txt": "\n".join([*BERT_SPECIALS, "a", "A"]), "tokenizer_config.json": '{"do_lower_case": true}'}
    assert load_files(tmp_path, files).tokenize("A") == ["a"]


def test_vocab_txt_from_windows_with_added_tokens(tmp_path):
    text = "\ufeff" + "\r\n".join([*BERT_SPECIALS, "\u2028", "<S>", "a", ""])
    tokenizer = load_files(tmp_path, {"vocab.txt": text, "added_tokens.json": '{"quokka": 8}'})
    assert BatchTokenizer(tokenizer)(["A quokka"]).ids.tolist() == [7, 8]
    assert Vocabulary.of(tokenizer).special_ids == (0, 1, 2, 3, 4)


def test_vocab_txt_with_a_repeated_line_keeps_ids_apart(tmp_path):
    tokenizer = load_files(tmp_path, {"vocab.txt": "[UNK]\n[MASK]\na\na\nb"})
    ids = list(tokenizer.get_vocab().values())
    assert len(set(ids)) == len(ids)
    assert BatchTokenizer(tokenizer)(["a b"]).ids.tolist() == [3, 4]


def test_a_missing_mask_token_is_not_made_up(tmp_path):
    tokenizer = load_files(tmp_path, {"vocab.txt": "\n".join([*BERT_SPECIALS[:4], "a"])})
    assert (tokenizer.mask_token_id, len(tokenizer)) == (None, 5)
    assert survives_saving(tokenizer, tmp_path)


@pytest.mark.parametrize("config", [{}, {"config.json": '{"model_type": "bert"}'}])
def test_only_tokenizer_json(tokenizer, corpus, tmp_path, config):
    loaded = load_files(tmp_path, {"tokenizer.json": tokenizer.backend_tokenizer.to_str(), **config})
    assert Vocabulary.of(loaded) == Vocabulary.of(tokenizer)
    assert loaded(corpus[::50]).input_ids == tokenizer(corpus[::50]).input_ids
    assert survives_saving(loaded, tmp_path)


def test_only_vocab_json_and_merges(trained, tmp_path):
    original = trained("bpe")
    original.backend_tokenizer.model.save(str(tmp_path))
    loaded = load_tokenizer(str(tmp_path))
    assert Vocabulary.of(loaded) == Vocabulary.of(original)
    assert loaded("the <mask> of a café").input_ids == original("the <mask> of a café").input_ids
    assert survives_saving(loaded, tmp_path)


def test_vocab_json_and_merges_of_a_decoder(tmp_path):
    vocab = json.dumps({"a": 0, "Ġ": 1, "Ġa": 2, "<|endoftext|>": 3})
    tokenizer = load_files(tmp_path, {"vocab.json": vocab, "merges.txt": "Ġ a\n"})
    assert (tokenizer("a a").input_ids, tokenizer.eos_token_id, len(tokenizer)) == ([0, 2], 3, 4)
    assert survives_saving(tokenizer, tmp_path)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "no whole set"),
        ({"vocab.json": '{"Ġ": 0}'}, "no whole set"),
        ({"config.json": '{"model_type": "roberta"}'}, "no vocabulary"),
        ({"config.json": '{"model_type": "xlm-roberta"}'}, "no vocabulary"),
        ({"config.json": '{"model_type": "roberta"}', "vocab.json": '{"Ġ": 0, "a": 1}'}, "can't be loaded"),
        ({"tokenizer_config.json": '{"tokenizer_class": "BertTokenizer"}'}, "no vocabulary"),
        ({"tokenizer_config.json": '{"auto_map": {"AutoTokenizer": ["mine.Mine", null]}}'}, "never run"),
        ({"tokenizer.json": '{"model": '}, "tokenizer.json is not valid JSON"),
        ({"tokenizer.json": "{}"}, "'model' is missing"),
        ({"spiece.model": "cut"}, "not a whole SentencePiece model"),
        ({"tokenizer.model": "", "config.json": '{"model_type": "t5"}'}, "not a whole SentencePiece model"),
        ({"vocab.txt": ""}, "lacks the unknown token"),
        ({"vocab.txt": "a\nb"}, r"lacks the unknown token \[UNK\]"),
        ({"vocab.txt": b"[UNK]\ncaf\xe9"}, "not UTF-8"),
        ({"vocab.json": '{"a</w>": 0}', "merges.txt": ""}, "not byte level"),
    ],
)
def test_an_unusable_folder_is_refused(tmp_path, files, cause):
    with pytest.raises(UsageError, match=f"^--tokenizer .*{cause}.*--new_tokenizer"):
        load_files(tmp_path, files)


def test_the_message_names_the_flag(tmp_path):
    with pytest.raises(UsageError, match=r"^--init_from .*does not exist"):
        load_tokenizer(str(tmp_path / "gone"), "--init_from")


@pytest.mark.parametrize(
    ("name", "model_type", "algorithm", "shift"),
    [
        ("spiece.model", "albert", "unigram", 0),
        ("spiece.model", "bert", "unigram", 0),
        ("spiece.model", None, "unigram", 0),
        ("sentencepiece.bpe.model", "xlm-roberta", "unigram", 1),
        ("tokenizer.model", None, "bpe", 0),
    ],
)
def test_only_a_sentencepiece_model(tmp_path, corpus, name, model_type, algorithm, shift):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus[:300]),
        model_writer=model,
        model_type=algorithm,
        vocab_size=200,
        control_symbols=["<pad>", "[CLS]", "[SEP]", "[MASK]"],
        minloglevel=2,
    )
    config = {"config.json": json.dumps({"model_type": model_type})} if model_type else {}
    tokenizer = load_files(tmp_path, {name: model.getvalue(), **config})
    text = "the statement assigns a value to the target"
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(text)
    for spaced in (text, text.replace(" ", "  ")):
        assert BatchTokenizer(tokenizer)([spaced]).ids.tolist() == [id_ + shift for id_ in expected]
    assert tokenizer.decode([id_ + shift for id_ in expected]) == text
    vocabulary = Vocabulary.of(tokenizer)
    assert vocabulary.mask_id is not None and len(vocabulary.prefix) == len(vocabulary.suffix) == 1
    assert survives_saving(tokenizer, tmp_path)

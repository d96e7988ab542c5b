import pytest

from pretrain.config.flags import ReadingFlags
from pretrain.data.sources import open_corpora, open_for_evaluation
from pretrain.errors import UsageError


def test_each_source_has_its_own_config(write, tmp_path):
    write("set/en/train.txt", "English")
    write("set/en/dev.txt", "Held out")
    write("set/fr/train.txt", "Français")
    flags = ReadingFlags(dataset=f"{tmp_path / 'set'},{write('a,b.txt', 'Other')}", dataset_config="en,")
    assert [list(corpus.train.documents()) for corpus in open_corpora(flags)] == [["English"], ["Other"]]
    assert [list(source.documents()) for source in open_for_evaluation(flags)] == [["Held out"], ["Other"]]


def test_too_many_configs_are_refused():
    with pytest.raises(UsageError, match="2 configurations for 1 source"):
        open_corpora(ReadingFlags(dataset="sample", dataset_config="a,b"))


def test_the_default_flags_read_a_local_wikitext(write, tmp_path, monkeypatch):
    write("Salesforce/wikitext/train.txt", " = Title = \n")
    monkeypatch.chdir(tmp_path)
    assert list(open_corpora(ReadingFlags())[0].train.documents()) == ["= Title ="]

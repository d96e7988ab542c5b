import json

import pytest

from pretrain.data.reading import ReadOptions, open_corpus
from pretrain.errors import UsageError

ROWS = [("The ferry left early, as usual.", "1"), ("Nobody saw it go today.", "0"), ("It came back at dusk.", "1")]
TABS = "".join(f"{text}\t{label}\n" for text, label in ROWS)
ARRAYS = "".join(json.dumps(row) + "\n" for row in ROWS)


def table(path, *columns, **options):
    """Return a file's column names, whether they are mere positions, and its rows."""
    seen = []
    source = open_corpus(str(path), None, ReadOptions(columns=columns, **options)).train
    rows = [row.cells for row in source.rows(lambda found: seen.append(found) or found.names)]
    return list(seen[0].names), seen[0].is_positional, rows


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", TABS),
        ("a.csv", TABS),
        ("a.txt", TABS),
        ("a.csv", "".join(f'"{text}",{label}\r\n' for text, label in ROWS)),
        ("a.csv", "sep=;\n" + TABS.replace("\t", ";")),
        ("a.tsv", "text\tlabel\n" + TABS),
        ("a.tsv", TABS.replace("\t0\n", "\t0\tits source\tits licence\n")),
        ("a.jsonl", ARRAYS),
        ("a.json", ARRAYS),
        ("a.json", json.dumps(ROWS)),
        ("a.json", json.dumps({"data": ROWS}, indent=1)),
    ],
)
def test_columns_names_a_table_with_no_header(write, read, name, content):
    path = write(name, content)
    assert table(path, "text", "label") == (["text", "label"], False, ROWS)
    assert read(path, columns=("text", "label")) == [text for text, _ in ROWS]


def test_files_with_names_of_their_own_ignore_columns(write, read):
    assert read(write("a.jsonl", '{"text": "One."}\n'), columns=("a", "b")) == ["One."]
    assert read(write("a.txt", "One.\nTwo.\n"), columns=("a", "b")) == ["One.", "Two."]
    assert read(write("a.csv", "label,text\n1,One.\n"), columns=("text", "label")) == ["One."]


def test_arrays_are_positional_columns(write, read):
    path = write("a.jsonl", ARRAYS + '["a", "b", "c"]')
    names, is_positional, rows = table(path)
    assert (names, is_positional) == (["column 1", "column 2", "column 3"], True)
    assert rows == [*((*row, "") for row in ROWS), ("a", "b", "c")]
    assert read(write("b.jsonl", ARRAYS)) == [text for text, _ in ROWS]
    assert read(write("b.jsonl", ARRAYS), version=1) == [cell for row in ROWS for cell in row]


def test_a_txt_file_with_a_header_and_tabs_is_a_table(write, read):
    assert table(write("a.txt", "sentence_A\tscore\n" + TABS)) == (["sentence_A", "score"], False, ROWS)
    assert read(write("b.txt", TABS)) == TABS.splitlines()


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"),
    [
        ("a.tsv", TABS, (), "line 1: .* --columns"),
        ("a.csv", "great film,1\ndull,0\n", (), "line 1: .* --columns"),
        ("a.tsv", TABS, ("a", "b", "c"), "names 3 column.* have 2"),
        ("a.tsv", TABS, ("text",), "names 1 column.* have 2"),
        ("a.tsv", TABS + "A stray\ttab\t1\n", ("text", "label"), "line 4: 3 cells where --columns names 2"),
        ("a.tsv", "review\tstars\n" + TABS, ("text", "label"), "line 1: this looks like a header"),
        ("a.tsv", "A report\t\n" + TABS.replace("\t", "\tx"), ("text", "label"), "line 1: .* or a title"),
        ("a.jsonl", ARRAYS + '["a"]', ("text", "label"), "line 4: the array has 1 item"),
        ("a.jsonl", ARRAYS + '{"text": "a"}', (), "line 4: the record is not a JSON array"),
        ("a.tsv", TABS, ("text", "Text"), "different names"),
    ],
)
def test_what_does_not_fit_is_refused(write, name, content, columns, message):
    with pytest.raises(UsageError, match=message):
        table(write(name, content), *columns)


def test_sources_that_few_rows_have_may_be_named(write):
    path = write("sts-train.csv", TABS * 400 + '"Late, it was.\t0\ta\tb\n')
    rows = table(path, "text", "label", "source1", "source2")[2]
    assert rows == [(*row, "", "") for row in ROWS * 400] + [('"Late, it was.', "0", "a", "b")]

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pretrain.data.reading import ReadReport
from pretrain.data.reading.formats.compression import CHUNK_BYTES

A, B = "The ferry left early.", "Nobody saw it go."

SAME_DOCUMENTS = {
    "semicolons.csv": f"id;text\n1;{A}\n2;{B}\n",
    "comma-in-the-last-line.csv": f"review;mood\n{A};good\n{B};so, so\n",
    "pipes.csv": f"id|text\n1|{A}\n2|{B}\n",
    "tabs.csv": f"id\ttext\n1\t{A}\n2\t{B}\n",
    "commas.tsv": f"id,text\n1,{A}\n2,{B}\n",
    "declared.csv": f"\ufeffsep=^\r\nid^text\r\n1^{A}\r\n2^{B}\r\n",
    "title.CSV": f"\ufeffHarbour log;\r\n;\r\nNr; TEXT \r\n1;{A}\r\n;\r\n\r\n2;{B}\r\n",
    "title-with-commas.csv": f"Harbour log, March\nExported,2024-03-01\nid,text\n1,{A}\n2,{B}\n",
    "title-and-other-name.csv": f"Harbour log,,\nid,note,day\n1,{A},Mon\n2,{B},Tue\n",
    "title-and-one-column.csv": f"Harbour log\n\ntext\n{A}\n{B}\n",
    "one-column.csv": f'note\n{A}\n"{B}"\n',
    "index.csv": f",note\n0,{A}\n1,{B}\n",
    "text-as-a-value.csv": f"kind,note\ntext,{A}\nvoice,{B}\n",
    "padded.csv": f'id , text , x\n1 , "{A}" , a\n2 , "{B}" , b\n',
    "trailing-separators.csv": f"id,text,,\n1,{A}\n2,{B},,,\n",
    "joined.csv": f"\ufeffid,text\n1,{A}\n\ufeffid,text\n2,{B}\n",
    "joined-one-column.csv": f'\ufeff"text"\n{A}\n\ufeff"text"\n{B}\n',
    "metadata.csv": f"url,author,when,body\nhttp://a.example/1,Ann Lee,2024-03-01 10:00,{A}\n,Bo,,{B}\n",
    "mixed.jsonl": f'{{"text": "{A}", "m": 1}}\n\n{{"text": null}}\n{{"m": []}}\n\ufeff{{"Text ": "{B}", "m": {{}}}}',
    "nan.jsonl": f'{{"text": "{A}"}}\n{{"text": NaN}}\n{{"text": "{B}"}}\n',
    "strings.jsonl": f'"{A}"\n"{B}"\n',
    "other-name.ndjson": f'{{"id": 1, "note": "{A}"}}\r{{"id": 2, "note": "{B}"}}\r',
    "lines.json": f'{{"text": "{A}"}}\n{{"text": "{B}"}}\n',
    "array.jsonl": json.dumps([{"text": A}, {"text": B}], indent=1),
    "joined-arrays.json": f'\ufeff["{A}"]\n\ufeff["{B}"]',
    "pretty.jsonl": json.dumps({"text": A}, indent=1) + json.dumps({"text": B}, indent=1),
    "wrapped.json": json.dumps({"version": "2", "data": [{"text": A}, {"text": B}]}),
}


@pytest.mark.parametrize("name", SAME_DOCUMENTS)
def test_files_as_people_save_them(write, read, name):
    assert read(write(name, SAME_DOCUMENTS[name])) == [A, B]


def test_a_cell_is_text_whatever_it_looks_like(write, read):
    cells = ["null", "NA", "007", "1e3", "TRUE", "text", "=1+1"]
    assert read(write("a.csv", "id,text\n" + "".join(f"1,{cell}\n" for cell in cells))) == cells
    assert read(write("a.jsonl", '{"text": 1e3}\n{"text": 1.50}')) == ["1e3", "1.50"]


def test_the_word_text_in_a_row_does_not_make_it_the_header(write, read):
    assert read(write("a.csv", "kind,content\ntext,Hi\nvoice,Bye\n")) == ["Hi", "Bye"]
    assert read(write("a.csv", f"note\n{A}\ntext\n{B}\n")) == [A, "text", B]


def test_one_column_needs_no_quotes(write, read):
    assert read(write("a.csv", 'text\nYes, please\nNo; "thanks"\n')) == ["Yes, please", 'No; "thanks"']


@pytest.mark.parametrize(
    ("name", "template"), [("a.csv", 'id,text\r\n1,"{}"\r\n2,end\r\n'), ("a.json", '[{{"text": "{}"}}, "end"]')]
)
def test_a_cell_of_megabytes(write, read, name, template):
    cell = ("a, b " * 200 + "\n") * 3000 + "c"
    assert read(write(name, template.format(cell))) == [cell, "end"]


@pytest.mark.parametrize("offset", range(0, 40, 3))
def test_a_chunk_may_end_anywhere_in_a_json_array(write, read, offset):
    long = "x" * (CHUNK_BYTES - offset)
    assert read(write("a.json", f'["{long}", 12345.5, {{"text":"\\u00e9","a":false}}]')) == [long, "12345.5", "é"]


def test_a_tsv_may_hold_quotes_as_ordinary_characters(write, read):
    texts = ['"Go," she said.', '"An open quote', 'and its end"', '"Whole."']
    assert read(write("a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))) == texts


def test_stray_quotes_never_merge_rows(write, read, refusal):
    content = 'id,text\n1,"Open\n2,Middle\n3,A nail of 5"\n'
    assert "line 2: quotes join lines" in refusal(write("a.csv", content))
    assert read(write("a.tsv", content.replace(",", "\t"))) == ['"Open', "Middle", 'A nail of 5"']
    assert read(write("a.csv", content), version=1) == ["Open\n2,Middle\n3,A nail of 5"]


def test_the_whole_tsv_decides_whether_it_has_quoting(write, read):
    texts = ['"Whole."', *[A] * 2000, '"Come and look, she said.', B]
    assert read(write("a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))) == texts
    texts = [*[A] * 2000, "Two\nlines", "A\ttab", '"Go," she said.']
    quoted = ['"' + text.replace('"', '""') + '"' if text != A else text for text in texts]
    assert read(write("b.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in quoted))) == texts


BROKEN_ON_LINE_3 = {
    "extra-cell.csv": f"id,text\n1,{A}\n2,Yes, please\n3,{B}\n",
    "short-row.csv": f"id,text,x\n1,{A},a\n2,cut\n3,{B},b\n",
    "open-quote.csv": f'id,text\n1,{A}\n2,"Never closed\n3,{B}\n',
    "open-quote-before-another.csv": f'id,text\n1,{A}\n2,"Never closed\n3,"{B}"\n',
    "text-after-quote.csv": f'id,text\n1,{A}\n2,"Go" she said\n3,{B}\n',
    "cut.jsonl": f'{{"text": "{A}"}}\n\n{{"text": "cu\n{{"text": "{B}"}}\n',
    "two-on-a-line.jsonl": f'"{A}"\n\n{{"text": "a"}}{{"text": "b"}}\n"{B}"\n',
    "list.jsonl": f'"{A}"\n\n{{"text": ["a"]}}\n"{B}"\n',
    "half-an-escape.jsonl": f'"{A}"\n\n{{"text": "\\ud83d"}}\n"{B}"\n',
    "deep.jsonl": f'"{A}"\n\n{"[" * 100_000}\n"{B}"\n',
    "wrong-type.json": f'[\n"{A}",\n{{"text": true}},\n"{B}"]',
}


@pytest.mark.parametrize("name", BROKEN_ON_LINE_3)
def test_a_broken_record_is_named_or_skipped_alone(write, read, refusal, log, name):
    path = write(name, BROKEN_ON_LINE_3[name])
    message = refusal(path)
    assert f"{name}, line 3: " in message and "--max_bad_records" in message
    report = ReadReport()
    assert read(path, report=report, max_bad_records=1) == [A, B]
    assert [record.startswith(f"{path}, line 3: ") for record in report.bad_records] == [True]
    assert any(report.bad_records[0] in line for line in log)


def test_files_share_the_allowance_of_broken_records(write, refusal, tmp_path):
    write("a.jsonl", '"fine"\n{')
    write("b.jsonl", '"fine"\n{')
    assert "b.jsonl, line 2" in refusal(tmp_path, max_bad_records=1)


@pytest.mark.parametrize("content", ['[\n"a",\n"b', '[\n"a",\n"b"', '[\n"a"\n"b"]', '[\n"a",\n{"text" "b"}]'])
def test_a_broken_array_is_refused(write, refusal, content):
    assert "a.json, line 3: not valid JSON" in refusal(write("a.json", content), max_bad_records=5)


@pytest.mark.parametrize(
    ("name", "content", "options", "named"),
    [
        ("a.csv", f"ask,reply\n{A},{B}\n", {}, ["'ask'", "'reply'", "--text_column"]),
        ("a.jsonl", json.dumps({"title": A, "body": B}), {}, ["'title'", "'body'", "--text_column"]),
        ("a.csv", f"id,note\n1,{A}\n", {"text_column": "nope"}, ["'nope'", "'id'", "'note'"]),
        ("a.csv", f"text,text\n{A},{B}\n", {}, ["2 columns named"]),
        ("a.csv", "x,y\n1,2\n", {}, ["no column holds text"]),
        ("a.csv", f"1,{A}\n2,{B}\n", {}, ["line 1", "header"]),
        ("a.csv", f"{A}\n{B}\n", {}, ["line 1", "header"]),
        ("a.csv", "Hello,greeting\nGoodbye,farewell\n", {}, ["--text_column"]),
        ("a.csv", f"id,text\n1,{A},x\n2,{B},y\n", {}, ["line 2", "3 cells"]),
        ("a.csv", "id,note\n", {}, ["no documents"]),
        ("a.json", "[]", {}, ["no documents"]),
        ("a.parquet", "not parquet", {}, ["can't be read as Parquet"]),
    ],
)
def test_an_unclear_table_is_refused(write, refusal, name, content, options, named):
    message = refusal(write(name, content), **options)
    assert all(part in message for part in [name, *named]), message


def test_the_text_column_is_named_in_any_case(write, read):
    path = write("a.csv", f"Survey\nWhat did you see today?, Full Reply \n{A},{B}\n")
    assert read(path, text_column="full_reply") == [B]
    assert read(path, text_column="What did you see today?") == [A]


def test_a_chinese_column_is_found_beside_labels(write, read):
    assert read(write("a.csv", "编号,类别,内容\n1,体育,今天的比赛改到下午三点。\n")) == ["今天的比赛改到下午三点。"]


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.binary(), pa.dictionary(pa.int8(), pa.string())])
def test_parquet_columns(tmp_path, write, read, refusal, kind):
    path = tmp_path / "a.parquet"
    notes = pa.array([A, None, B]).cast(kind)
    pq.write_table(pa.table({"id": [1, 2, 3], "tags": [["a"], [], None], "note": notes}), path, row_group_size=2)
    report = ReadReport()
    assert read(path, report=report) == [A, B]
    assert report == ReadReport(documents=2, blank=1, bytes_read=path.stat().st_size)
    assert read(write("no-extension", gzip.compress(path.read_bytes()))) == [A, B]
    assert "row 1: 'tags' is a list" in refusal(path, text_column="tags")
    assert "cut.parquet can't be read" in refusal(write("cut.parquet", path.read_bytes()[:-20]))


@pytest.mark.parametrize(
    ("record", "keys"),
    [
        ({"id": 2, "content": "Hello"}, "'id', 'content'"),
        ({"text": None, "body": B}, "'text', 'body'"),
        ({"utterance": B}, "'utterance'"),
        ({"data": {"paragraphs": [B]}}, "'data'"),
    ],
)
def test_text_under_another_key_is_a_bad_record_not_a_blank(write, read, refusal, record, keys):
    path = write("a.jsonl", "\n".join(map(json.dumps, [{"text": A}, record, {"text": A}])))
    message = refusal(path)
    assert "a.jsonl, line 2" in message and f"its keys are {keys})" in message
    report = ReadReport()
    assert read(path, report=report, max_bad_records=1) == [A, A]
    assert (report.blank, len(report.bad_records)) == (0, 1)


def test_a_record_with_only_metadata_is_blank(write, read):
    records = [{"title": B, "text": A}, {"title": B}, {"title": B, "text": ""}, {"id": 4, "error": "timeout"}]
    report = ReadReport()
    assert read(write("a.jsonl", "\n".join(map(json.dumps, records))), report=report) == [A]
    assert report.blank == 3

import pytest

from pretrain.data.reading import ReadReport
from pretrain.data.reading.formats.compression import CHUNK_BYTES
from pretrain.errors import UsageError

WESTERN = [
    "It’s fine",
    "Price: £5, or €6 – about ½ of 25°C ±1 m²",
    "Un café",
    "L’été dernier, à Noël, l’œuvre a été créée « là-bas ».",
    "Größe und Grüße aus Köln, „so“ heißt es.",
    "¿El niño comió mañana? ¡Sí!",
    "NÃO há informação à venda.",
    "Blåbærsyltetøy på brød",
    "Hyvää päivää, mitä kuuluu?",
    "Það er gott veður í dag.",
    "A naïve señor from Zürich met Mr Ångström at the café.",
    "Brand™ and Other® © 2020 … “quoted”—really",
]
OTHERS = [
    ("gbk", "今天的会议改到下午三点。"),
    ("gbk", "你好"),
    ("gbk", "We use 中文 here and 模型 there."),
    ("big5", "今天的會議改到下午三點。"),
    ("shift_jis", "今日はいい天気ですね。"),
    ("euc_kr", "오늘은 날씨가 좋습니다."),
    ("iso2022_jp", "今日はいい天気ですね。"),
    ("cp1251", "Привет, как дела?"),
    ("koi8_r", "Сегодня хорошая погода."),
    ("cp1253", "Καλημέρα σε όλους."),
    ("cp1255", "שלום עולם"),
    ("cp1256", "مرحبا بالعالم"),
    ("cp874", "สวัสดีครับ"),
    ("cp1250", "Dnes večer přijde můj přítel."),
    ("cp1250", "Była sobie łąka, a na niej gęś."),
    ("cp1250", "Az idő ma gyönyörű, és a nők örülnek."),
    ("cp1250", "Večeras ćemo ići u kuću."),
    ("cp1250", "Mâine mergem în oraş după masă."),
    ("cp1254", "Bugün hava çok güzel, dışarı çıkalım mı?"),
    ("cp1257", "Šiandien gražus oras, ačiū už pagalbą."),
    ("mac_roman", "The café’s crème is worth it."),
    ("cp850", "Grüße aus Köln."),
]
TOO_FEW_WORDS = (
    "你好",
    "Dnes večer přijde můj přítel.",
    "Była sobie łąka, a na niej gęś.",
    "Večeras ćemo ići u kuću.",
    "Šiandien gražus oras, ačiū už pagalbą.",
    "The café’s crème is worth it.",
    "Grüße aus Köln.",
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["\ufeff", ""])
@pytest.mark.parametrize("texts", [["Größe zählt.", "一起去公园。"], ["一起去公园。", "好的。"]])
def test_unicode_encodings_also_in_joined_files(write, read, encoding, mark, texts):
    assert read(write("a.txt", "".join(f"{mark}{text}\r\n" for text in texts).encode(encoding))) == texts


@pytest.mark.parametrize("text", WESTERN)
def test_windows_1252_is_read_with_a_warning(write, read, log, text):
    assert read(write("a.txt", text.encode("cp1252"))) == [text]
    assert any(line.startswith("WARNING") and "Windows-1252" in line for line in log)


@pytest.mark.parametrize(("encoding", "text"), OTHERS)
def test_other_encodings_are_found_or_refused_but_never_garbled(write, read, log, encoding, text):
    path = write("a.txt", f"{text}\n".encode(encoding))
    if text in TOO_FEW_WORDS:
        with pytest.raises(UsageError, match="--encoding"):
            read(path)
    else:
        assert read(path) == [text]
        assert any("is read as" in line and "--encoding" in line for line in log)
    assert read(path, encoding=encoding) == [text]


def test_a_neighbour_of_windows_1252_is_found_in_english_text(write, read):
    lines = ["The ferry left early, and nobody in the village saw it go."] * 500 + ["Dnes večer přijde můj přítel."]
    content = "\n".join(lines).encode("cp1250")
    assert read(write("a.txt", content)) == lines
    assert read(write("a.txt", content), version=1)[-1] == "Dnes veèer pøijde mùj pøítel."


def test_the_encoding_may_show_only_late(write, read, refusal):
    ascii_lines = (b"and so it went on " * 56 + b"until the night\n") * (3 * CHUNK_BYTES // 1024)
    assert read(write("a.txt", ascii_lines + "Un café noir".encode("cp1252")))[-1] == "Un café noir"
    assert read(write("a.txt", ascii_lines + "Привет всем".encode("cp1251")))[-1] == "Привет всем"
    joined = "Un café noir\n".encode("cp1252") + ascii_lines + "Привет всем".encode("cp1251")
    assert "line 3074" in refusal(write("a.txt", joined))


def test_a_last_byte_beyond_ascii_is_not_taken_for_cut_utf8(write, read):
    assert read(write("a.txt", b"Un caf\xe9")) == ["Un café"]


@pytest.mark.parametrize(
    ("content", "encoding", "kept"),
    [
        ("Größe zählt\n".encode() + b"caf\xe9\nend\n", "utf-8", "Größe zählt"),
        ("café\n".encode() + "Größe zählt\nend\n".encode("cp1252"), "utf-8", "café"),
        (b"plain\nstray \xff\xfe bytes\nend\n", "utf-8", "plain"),
        ("\ufeffplain\n\ud800\nend\n".encode("utf-16-be", "surrogatepass"), "utf-16", "plain"),
    ],
    ids=["1252 in utf-8", "utf-8 in 1252", "stray bytes", "utf-16"],
)
def test_a_line_in_another_encoding_is_a_broken_record(write, read, refusal, content, encoding, kept):
    path = write("a.txt", content)
    assert "--encoding" in refusal(path)
    assert "a.txt, line 2" in refusal(path, encoding=encoding)
    report = ReadReport()
    assert read(path, report=report, encoding=encoding, max_bad_records=1) == [kept, "end"]
    assert len(report.bad_records) == 1


def test_one_stray_byte_never_garbles_a_file_of_utf8(write, read, refusal):
    lines = ["The ferry left early, and nobody in the village saw it go. It’s late."] * 50
    path = write("a.txt", "\n".join(lines).encode() + b"\nThe caf\xe9 is closed.")
    assert "--encoding utf-8" in refusal(path, max_bad_records=1)
    assert read(path, max_bad_records=1, version=1) == lines


@pytest.mark.parametrize("count", [1, 50])
def test_stray_zeros_and_colour_codes_do_not_make_another_encoding(write, read, count):
    lines = ["\x1b[32mThe ferry left early and nobody saw it go at all today.\0", "\0It came back at dusk."] * count
    assert read(write("a.txt", "\n".join(lines))) == lines


def test_a_wrong_encoding_flag_is_named(write, refusal):
    assert "--encoding utf-8" in refusal(write("a.txt", b"caf\xe9 noir"), encoding="utf-8")


def test_the_flag_spares_the_unicode_files_of_a_mixed_folder(write, read, tmp_path):
    text = "今天的会议改到下午三点。"
    for encoding in ("gbk", "utf-8", "utf-8-sig", "utf-16"):
        write(f"{encoding}.txt", text.encode(encoding))
    assert read(tmp_path, encoding="gbk") == [text] * 4

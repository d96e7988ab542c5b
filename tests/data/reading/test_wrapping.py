import textwrap

import pytest

from pretrain.config.flags import ReadingFlags
from pretrain.data.sources import open_corpora

SENTENCES = [
    "The ferry left early on that grey morning.",
    "Nobody in the village, not even the harbour master's eldest daughter, saw it go.",
    "It came back at dusk.",
    "By then the fishermen had mended all of their nets and gone home!",
]
PARAGRAPHS = [" ".join((SENTENCES * 3)[n : 2 * n + 4]) for n in range(4)]


def documents(path, **flags):
    (corpus,) = open_corpora(ReadingFlags(dataset=str(path), **flags))
    return list(corpus.train.documents())


@pytest.mark.parametrize("width", [40, 72, 120])
@pytest.mark.parametrize("end", ["\n", "\r\n", " \n"])
def test_hard_wrapped_text_is_read_by_paragraph(write, width, end):
    wrapped = [textwrap.fill(text, width) for text in PARAGRAPHS]
    blocks = ["# A title", *wrapped, "- a list\n- of two"]
    path = write("a.txt", "\n\n".join(blocks).replace("\n", end).encode())
    assert documents(path) == blocks
    assert documents(path, documents="line") == "\n".join(blocks).split("\n")


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(PARAGRAPHS),
        "\n\n".join(["\n".join(SENTENCES)] * 5),
        "\n\n".join(["\n".join([SENTENCES[3]] * 4)] * 5),
        "\n\n".join(["\n".join(["the ferry left early and came back at dusk"] * 4)] * 5),
        "\n\n".join(["The\tO\nferry\tO\n.\t."] * 5),
        "a headline of much the same length as the others\n" * 500 + "The end.",
        "A title that is as long as the text below it\nThe ferry left early on that morning.",
    ],
    ids=["paragraph a line", "sentence a line", "even sentences", "no punctuation", "word a line", "headlines", "two"],
)
def test_other_text_is_read_by_line(write, text):
    assert documents(write("a.txt", text)) == [line for line in text.split("\n") if line]

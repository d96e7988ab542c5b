"""Question answering and multiple choice are compared with the stock classes, and read the public sets' layouts."""

import json
import random
import unicodedata
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from pretrain import RunStopped, UsageError, compare, finetune, predict
from pretrain.commands.data import preview
from pretrain.data.labelled.items import Item
from pretrain.model.loading import hf_models
from pretrain.tasks import task_class
from pretrain.tasks.question_answering.answers import squad_scores
from tests import forks, jobs
from tests.case_runner import stopping_at
from tests.tasks.conftest import FILLERS, TOPICS
from tests.tasks.ranks import finetune_all
from tests.tasks.test_embedding import WORDS, full, gradients, records, write_lines

QA, CHOICE = TASKS = ("question_answering", "multiple_choice")
PLAIN = FILLERS[:-1]


def questions(count, seed):
    """The answer is the context's one animal. Some contexts have none, and some need several windows."""
    draw = random.Random(seed)
    for number in range(count):
        words, animal = draw.choices(PLAIN, k=draw.choice([6, 12, 40])), draw.choice(TOPICS["animal"])
        place = draw.randrange(len(words))
        words[place] = animal if number % 4 else "rome"
        context, start = " ".join(words), len(" ".join([*words[:place], ""]))
        answers = {"text": [animal], "answer_start": [start]} if number % 4 else {"text": [], "answer_start": []}
        yield {"id": str(number), "question": "we saw a", "context": context, "answers": answers}


def choices(count, seed):
    """The right choice is the one animal, among two to four."""
    draw = random.Random(seed)
    for _ in range(count):
        options = draw.sample(WORDS[3:], draw.randint(1, 3))
        options.insert(label := draw.randint(0, len(options)), draw.choice(TOPICS["animal"]))
        yield {"text": " ".join(draw.choices(PLAIN, k=6)), "choices": options, "label": label}


ROWS = {QA: questions, CHOICE: choices}


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("questions")

    def make(task, **more):
        sizes = {"dataset": 97, "validation_dataset": 24}
        data = {x: str(write_lines(folder / f"{task}.{x}.jsonl", ROWS[task](size, x))) for x, size in sizes.items()}
        settings = {"epochs": 5, "lr": 5e-3, "batch_size": 16, "dtype": "fp32", "max_seq_length": 32, "log_every": 1}
        return {"task": task, **data, **settings, "adam_eps": 1e-4, **more}

    return make


@pytest.fixture(scope="module")
def model_of(encoder, flags, tmp_path_factory):
    return cache(lambda task: finetune(encoder(), **flags(task), checkpoint_dir=tmp_path_factory.mktemp("runs")))


@pytest.fixture(params=TASKS)
def trained(request, model_of):
    return request.param, model_of(request.param)


def card_function(model, name):
    names = {}
    code = Path(model, "README.md").read_text().split("```python")[1].split("```")[0]
    exec(code.replace("path/to/this/folder", model), names)
    return names[name]


def test_it_learns_and_predict_and_the_cards_code_give_its_scores(trained, flags, tmp_path):
    task, result = trained
    held = flags(task)["validation_dataset"]
    predict(result["run"], dataset=held, output=tmp_path / "out.jsonl")
    rows, lines = records(Path(held)), records(tmp_path / "out.jsonl")
    if task == CHOICE:
        guesses = [line["label"] for line in lines]
        choose = card_function(result["model"], "choose")
        assert guesses == [choose(row["text"], row["choices"]) for row in rows]
        assert result["accuracy"] == np.mean([x["label"] == y for x, y in zip(rows, guesses, strict=True)]) > 0.9
        return
    answer, guesses = card_function(result["model"], "answer"), [line["answer"] for line in lines]
    assert guesses == [answer(row["question"], row["context"]) for row in rows] and "" in guesses
    assert guesses == [row["context"][x["start"] : x["end"]] for row, x in zip(rows, lines, strict=True)]
    expected = squad_scores([row["answers"]["text"] for row in rows], guesses)
    assert expected == {name: result[name] for name in expected} and result["exact_match"] > 0.9
    assert result["truncated"] == 0 and all(0 < line["probability"] <= 1 for line in lines)
    predict(result["run"], dataset=held, output=tmp_path / "out.jsonl", no_answer_threshold=1e6)
    assert all(line["answer"] for line in records(tmp_path / "out.jsonl"))


def test_a_stopped_run_resumes_bit_for_bit_and_its_head_carries_over(trained, encoder, flags, tmp_path):
    task, result = trained
    settings = flags(task, checkpoint_dir=tmp_path, run_name="run")
    with stopping_at(settings, 10), pytest.raises(RunStopped):
        finetune(encoder(), **settings)
    jobs.assert_same_run(finetune(load_checkpoint_dir=tmp_path / "run")["run"], result["run"])
    again = finetune(result["run"], **flags(task, lr=0, epochs=0.1, checkpoint_dir=tmp_path))
    assert again["loss"] == pytest.approx(result["loss"])


@pytest.mark.parametrize(
    "cases",
    [
        [("bert", "zero3")],
        full([("distilbert", "zero3"), ("modernbert", "zero2"), ("roberta", "zero0"), ("bert", "zero1")]),
    ],
)
def test_two_ranks_give_the_same_run(encoder, flags, tmp_path, cases):
    common = {"epochs": 1, "lr": 1e-3, "dropout": 0, "checkpoint_dir": tmp_path}
    alone = {(kind, x): finetune(encoder(kind), **flags(x, **common)) for kind, _ in cases for x in TASKS}
    split = common | {"batch_size": 4, "gradient_accumulation_steps": 2}
    runs = [(encoder(kind), flags(x, **split, ds_config=y, run_name=x + y + kind)) for kind, y in cases for x in TASKS]
    with forks.ranks(2, finetune_all, runs) as ranks:
        for rank in ranks:
            rank.ends_with(0)
    for kind, stage in cases:
        for task in TASKS:
            jobs.assert_same_run(tmp_path / (task + stage + kind), alone[kind, task]["run"], tolerance=2e-5)


@pytest.mark.parametrize("task", TASKS)
def test_dropout_0_reaches_a_head_with_a_rate_of_its_own(encoder, task):
    config = hf_models.with_dropout(transformers.AutoConfig.from_pretrained(encoder("distilbert")), 0.0)
    model = hf_models.new_model(config, task_class(task).auto_class)
    assert {module.p for module in model.modules() if isinstance(module, torch.nn.Dropout)} == {0}


@pytest.mark.parametrize("task", TASKS)
def test_compare_gives_the_tasks_own_scores(encoder, flags, task):
    (record,) = compare(encoder("modernbert"), **flags(task, epochs=0.3), seeds=1)
    assert list(record["mean"]) == (["exact_match", "f1"] if task == QA else ["accuracy"])


@pytest.mark.parametrize("kind", ["bert", "roberta", "modernbert", "modernbert-mean", "distilbert"])
@pytest.mark.parametrize("name", TASKS)
def test_the_loss_and_gradients_are_the_stock_classes(encoder, kind, name):
    task, tokenizer = task_class(name), transformers.AutoTokenizer.from_pretrained(encoder(kind))
    stock = getattr(transformers, task.auto_class).from_pretrained(encoder(kind)).eval()
    rows, text_encoder = list(ROWS[name](5, 0)), task.encoder(tokenizer, stock.config, 32)
    if name == QA:
        parts = (((x["question"], x["context"]), *map(tuple, x["answers"].values())) for x in rows)
        examples = text_encoder.encode([Item("", texts, labels, values=starts) for texts, labels, starts in parts])
        losses = [
            stock(**inputs, start_positions=span[:1], end_positions=span[1:]).loss
            for row in rows
            for inputs, span in stock_windows(tokenizer, stock, row, 32)
        ]
    else:
        items = [Item("", (x["text"], *x["choices"])) for x in rows]
        examples = text_encoder.encode(items, np.array([x["label"] for x in rows]))
        pairs = (
            tokenizer([x["text"]] * len(x["choices"]), x["choices"], padding=True, return_tensors="pt") for x in rows
        )
        losses = [
            stock(**{name: y[None] for name, y in taken(stock, inputs).items()}, labels=torch.tensor([x["label"]])).loss
            for x, inputs in zip(rows, pairs, strict=True)
        ]
    (expected := torch.stack(losses).mean()).backward()
    wanted = gradients(stock)
    stock.zero_grad()
    batch = examples.batch(np.arange(len(examples)))
    (loss := task.module(stock, task.loss).eval()(batch) / batch.num_targets).backward()
    torch.testing.assert_close((loss, gradients(stock)), (expected, wanted), atol=1e-5, rtol=1e-4)


def taken(model, inputs):
    return {name: x for name, x in inputs.items() if name != "token_type_ids" or model.config.model_type == "bert"}


def stock_windows(tokenizer, model, row, length):
    """Yield each window's inputs and the places of its answer, by the tokenizers library's own truncation."""
    question, context = (tokenizer(row[x], add_special_tokens=False).encodings[0] for x in ("question", "context"))
    room = length - len(question) - tokenizer.num_special_tokens_to_add(pair=True)
    context.truncate(room, min(128, room // 2))
    for part in [context, *context.overflowing]:
        pair = tokenizer.backend_tokenizer.post_process(question, part)
        span = [0, 0]
        for text, start in zip(*row.get("answers", {"": [], " ": []}).values(), strict=True):
            places = [pair.char_to_token(x, 1) for x in (start, start + len(text) - 1)]
            span = span if None in places else places
        inputs = {"input_ids": torch.tensor([pair.ids]), "token_type_ids": torch.tensor([pair.type_ids])}
        yield taken(model, inputs), torch.tensor(span) if "answers" in row else pair


@pytest.mark.hub
@pytest.mark.full
def test_a_published_model_gives_the_answers_of_a_stock_loop(tmp_path):
    name, filler = "distilbert/distilbert-base-cased-distilled-squad", "The river runs past old mills and farms. " * 70
    facts = {
        "Who built the bridge?": "The bridge was built by Ada Kowalski in 1887. ",
        "What is sold?": "They sell rye. ",
    }
    rows = [{"question": x, "context": y} for x, z in facts.items() for y in (z, filler + z, filler + z + filler)]
    predict(name, dataset=write_lines(tmp_path / "rows.jsonl", rows), output=tmp_path / "out.jsonl")
    tokenizer, model = (
        x.from_pretrained(name) for x in (transformers.AutoTokenizer, transformers.AutoModelForQuestionAnswering)
    )
    for row, line in zip(rows, records(tmp_path / "out.jsonl"), strict=True):
        spans = []
        for inputs, pair in stock_windows(tokenizer, model, row, 512):
            starts, ends = (x[0].tolist() for x in model(**inputs)[:2])
            own = [place for place, owner in enumerate(pair.sequence_ids) if owner == 1]
            spans += [
                (starts[i] + ends[j], pair.offsets[i][0], pair.offsets[j][1])
                for i in own
                for j in own
                if 0 <= j - i < 30
            ]
        assert (line["start"], line["end"]) == max(spans)[1:] and line["answer"] in ("Ada Kowalski", "rye")


def test_offsets_are_those_of_the_text_in_the_file(model_of, tmp_path):
    context = "  " + unicodedata.normalize("NFD", "città città we saw the horse near a città")
    rows = write_lines(tmp_path / "rows.jsonl", [{"question": "we saw a", "context": context}, {"question": "a"}])
    predict(model_of(QA)["run"], dataset=rows, output=tmp_path / "out.jsonl", no_answer_threshold=1e6)
    found, blank = records(tmp_path / "out.jsonl")
    assert (found["answer"], found["start"]) == ("horse", context.index("horse")) and blank["answer"] == ""


def test_answers_are_scored_as_in_squad():
    references, guesses = (
        [["The cat."], ["a big dog", "dog"], [], [], ["北京市"]],
        ["cat", "big red dog", "", "x", "北京"],
    )
    assert squad_scores(references, guesses) == pytest.approx({"exact_match": 2 / 5, "f1": (2 + 0.8 + 0.8) / 5})


CONTEXT, ASKED = "A cat saw the cat.", {"id": "1", "question": "Who?"}
QAS = [ASKED | {"answers": [{"text": "cat", "answer_start": 14}]}, ASKED | {"answers": [], "is_impossible": True}]
FOUND, NONE = (
    {"question": "Who?", "context": CONTEXT, "answers": x, "start": y} for x, y in ((["cat"], 14), ([], None))
)
FLAT = ASKED | {"title": "The cat that saw", "context": CONTEXT}
ARRAYS = "\"{'text': array(['cat'], dtype=object), 'answer_start': array([14], dtype=int32)}\""
PICKED = [{"text": "Who?", "choices": ["cat", "dog"], "label": x} for x in (0, 1)]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def previewed(capsys, tmp_path, name, content, task, **options):
    (tmp_path / name).write_bytes(content.encode())
    preview(task=task, dataset=tmp_path / name, limit=0, **options)
    return list(map(json.loads, capsys.readouterr().out.splitlines()))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "a.json",
            lines({"version": "v2", "data": [{"title": "T", "paragraphs": [{"context": CONTEXT, "qas": QAS}]}]}),
            2,
        ),
        ("a.jsonl", lines({"context": CONTEXT, "qas": QAS}), 2),
        ("a.jsonl", lines(*(FLAT | x for x in QAS)), 2),
        (
            "a.jsonl",
            lines(*(FLAT | {"answers": {"text": x, "answer_start": y}} for x, y in ((["cat"], [14]), ([], [])))),
            2,
        ),
        ("a.jsonl", lines(FLAT | {"context": f"  {CONTEXT}", "answer": "cat", "answer_start": 16}), 1),
        ("a.csv", f"Question,Context,Answer,answer_start\nWho?,{CONTEXT},cat,13.0\nWho?,{CONTEXT},,\n", 2),
        ("a.csv", f"question,context,answers\nWho?,{CONTEXT},{ARRAYS}\n", 1),
    ],
)
def test_questions_are_read_as_they_are_published(capsys, tmp_path, name, content, expected):
    assert previewed(capsys, tmp_path, name, content, QA) == [FOUND, NONE][:expected]


@pytest.mark.parametrize(
    ("name", "content", "changes"),
    [
        ("a.jsonl", lines(*PICKED), {}),
        ("a.csv", "text,choices,label\n" + "".join(f"Who?,\"['cat', 'dog']\",{x}\n" for x in ("cat", "dog")), {}),
        ("a.csv", "question,A,B,C,answer\nWho?,cat,dog,,A\nWho?,cat,dog,,b\n", {}),
        ("a.csv", "sentence,option1,option2,answer\nWho?,cat,dog,1\nWho?,cat,dog,2\n", {}),
        ("a.csv", "goal,sol1,sol2,label\nWho?,cat,dog,0\nWho?,cat,dog,-1\nWho?,cat,dog,1\n", {}),
        (
            "a.jsonl",
            lines(
                *(
                    {"question": "Who?", "choices": {"text": ["cat", "dog"], "label": x}, "answerKey": y}
                    for x, y in ((["A", "B"], "A"), (["1", "2"], "2"))
                )
            ),
            {},
        ),
        (
            "a.csv",
            "video-id,fold-ind,startphrase,sent1,sent2,gold-source,ending0,ending1,label\n"
            + "".join(f"v,7,Who? It is a,Who?,It is a,gold,cat,dog,{x}\n" for x in (0, 1)),
            {"choices": ["It is a cat", "It is a dog"]},
        ),
        (
            "a.jsonl",
            lines(
                *(
                    {"premise": "Who?", "choice1": "cat", "choice2": "dog", "question": "cause", "label": x, "idx": x}
                    for x in (0, 1)
                )
            ),
            {"text": "Who? What was the cause?"},
        ),
    ],
)
def test_choices_are_read_as_they_are_published(capsys, tmp_path, name, content, changes):
    assert previewed(capsys, tmp_path, name, content, CHOICE) == [row | changes for row in PICKED]


@pytest.mark.parametrize(
    ("task", "content", "message"),
    [
        (
            QA,
            f"question,context,answer\nWho?,{CONTEXT},cat\nWho?,{CONTEXT},dog\n",
            "line 3: the answer 'dog' is not in",
        ),
        (QA, "question,context,answer\nWho?,,cat\n", "line 2: the context is empty"),
        (QA, f"question,context\nWho?,{CONTEXT}\n", "no column holds the answers; give --label_column"),
        (QA, f"question,context,answer\nWho?,{CONTEXT},\n", "nor any other has an answer"),
        (QA, f"question,context,answer,is_impossible\nWho?,{CONTEXT},,false\n", "line 2: it has no answer, though"),
        (QA, f"question,context,answer,hint\nWho?,{CONTEXT},cat,it has four legs\n", "--ignore_columns hint"),
        (
            CHOICE,
            "text,a,b,label\nWho?,x,y,0\nWho?,x,y,1\nWho?,x,y,0\nWho?,x,y,5\n",
            "line 5: the label '5' names none",
        ),
        (CHOICE, "text,a,b,c,label\nWho?,x,y,z,1\nWho?,x,y,z,2\n", "numbers from 0 or numbers from 1; .*--label_names"),
        (CHOICE, "text,a,b,c,label\nWho?,x,,z,0\n", "line 2: a choice is empty"),
        (CHOICE, "text,a,b,label\nWho?,x,y,\n", "line 2: the row has no label"),
        (CHOICE, "text,left,right,label\nWho?,x,y,0\n", "give --choice_columns"),
    ],
)
def test_bad_rows_are_refused_by_line(capsys, tmp_path, task, content, message):
    with pytest.raises(UsageError, match=message):
        previewed(capsys, tmp_path, "a.csv", content, task)


def test_flags_settle_the_choices_and_predict_remembers_them(encoder, tmp_path):
    rows = "".join(f"we saw {word},cat,rice,{word},{1 + number % 2}\n" for number, word in enumerate(WORDS))
    (tmp_path / "a.csv").write_text("text,x,y,z,label\n" + rows)
    settings = {"dataset": tmp_path / "a.csv", "choice_columns": "x,y,z", "label_names": "1,2,3", "epochs": 1}
    result = finetune(encoder(), task=CHOICE, **settings, checkpoint_dir=tmp_path, dtype="fp32")
    predict(result["run"], dataset=tmp_path / "a.csv", output=tmp_path / "out.jsonl")
    assert [len(line["probabilities"]) for line in records(tmp_path / "out.jsonl")] == [3] * len(WORDS)

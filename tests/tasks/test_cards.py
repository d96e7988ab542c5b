import csv
import re
import shutil
from pathlib import Path

import pytest
import transformers

from pretrain import files, finetune, predict
from pretrain.commands.runs import export
from pretrain.experiment.card import model_card
from pretrain.tasks.classification import Classification
from pretrain.train import train
from tests.jobs import tiny


def card_and_settings(folder):
    card = (folder / "README.md").read_text("utf-8")
    return card, dict(re.findall(r"^\| `(.+?)` \| `(.*)` \|$", card, re.MULTILINE))


def run_example(folder):
    """Returns the example's code and what it prints."""
    code, printed = re.search(r"```python\n(.*?)```", card_and_settings(folder)[0], re.DOTALL)[1], []
    exec(code.replace("path/to/this/folder", str(folder)), {"print": printed.append})
    return code, printed[0]


def test_a_card_gives_what_was_really_used(tmp_path):
    flags = {"new_tokenizer": "wordpiece", "vocab_size": None, "tokens_per_batch": 96, "dtype": None, "arch": "bert"}
    run = train(**tiny(tmp_path, **flags, num_iterations=1, sampled_vocabulary=30000))
    card, settings = card_and_settings(run / "model")
    model = transformers.AutoModelForMaskedLM.from_pretrained(run / "model")
    assert f"{model.num_parameters():,} parameters" in card
    assert int(settings["vocab_size"]) == len(transformers.AutoTokenizer.from_pretrained(run / "model")) < 30000
    assert (settings["tokens_per_batch"], settings["dtype"]) == ("96", files.read_json(run / "run.json")["dtype"])
    unused = "batch_size global_batch_size decay_fraction min_lr widen_from sampled_vocabulary log_every profile"
    assert not settings.keys() & unused.split()
    assert "[MASK]" not in run_example(run / "model")[1][0]["sequence"]


def test_a_causal_models_card_has_no_masking_and_the_derived_split(tmp_path):
    run = train(**tiny(tmp_path, arch="gpt2", num_iterations=1, batch_size=2, global_batch_size=4))
    card, settings = card_and_settings(run / "model")
    assert "mask" not in card.replace(str(tmp_path), "") and settings["gradient_accumulation_steps"] == "2"
    assert run_example(run / "model")[1][0]["generated_text"]


@pytest.mark.parametrize("name", ["classifier", "tagger"])
def test_a_fine_tuned_models_card_has_its_labels_and_their_scores(name, request, tmp_path):
    result = request.getfixturevalue(name)
    export(result["run"], output=tmp_path / "best", step="best")
    card, settings = card_and_settings(tmp_path / "best")
    assert all(f"`{label}`" in card for label in files.read_json(tmp_path / "best" / "config.json")["label2id"])
    for label, x in result["labels"].items():
        assert f"| `{label}` | {x['precision']:.2%} | {x['recall']:.2%} | {x['f1']:.2%} | {x['support']} |" in card
    assert f"| Validation recall | {result['recall']:.2%} |" in card
    assert not settings.keys() & {"mask_prob", "recipe", "max_validation_documents", "tokenizer", "widen_until"}
    code, printed = run_example(tmp_path / "best")
    assert "text_pair" not in code and isinstance(printed, list)


def test_a_pair_classifiers_example_passes_a_pair(encoder, tmp_path):
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        rows = [
            ("a", "b", "label"),
            *((f"the cat {x}", f"{('rome', 'soup')[x % 2]} {x}", "xy"[x % 2]) for x in range(20)),
        ]
        csv.writer(file).writerows(rows)
    flags = {"text_column": "a", "text_pair_column": "b", "dtype": "fp32", "run_name": "run"}
    # The last step is the best, which alone has scores by label.
    flags |= {"epochs": 30, "eval_every": 30, "lr": 5e-3}
    result = finetune(
        encoder(), task="classification", dataset=tmp_path / "pairs.csv", checkpoint_dir=tmp_path, **flags
    )
    export(str(tmp_path / "run"), output=tmp_path / "latest", step=str(result["step"]))
    code, printed = run_example(tmp_path / "latest")
    assert '"text_pair"' in code and printed["label"] in "xy"
    assert "| Label | precision |" in card_and_settings(tmp_path / "latest")[0]


def test_a_classifiers_example_cuts_a_long_text_as_predict_does(encoder, settings, tmp_path):
    model = Path(finetune(encoder(), **settings(epochs=0.3, max_seq_length=12), checkpoint_dir=tmp_path)["model"])
    text, printed = "we saw a very old cat near rome " * 30, []
    (tmp_path / "in.txt").write_text(text)
    predict(model, dataset=tmp_path / "in.txt", output=tmp_path / "out.jsonl")
    exec(
        run_example(model)[0].replace("path/to/this/folder", str(model)).replace("Put your own text here.", text),
        {"print": printed.extend},
    )
    assert printed[0]["score"] == pytest.approx(
        max(files.read_json(tmp_path / "out.jsonl")["probabilities"].values()), abs=1e-5
    )


def test_a_card_hides_a_query_that_an_earlier_release_stored(classifier, tmp_path):
    run = shutil.copytree(classifier["run"], tmp_path / "run")
    flags = files.read_json(run / "hparams.json") | {"dataset": "https://example.org/a.csv?hunter2"}
    files.write_json(run / "hparams.json", flags)
    card = model_card(run / "model", run, 1, Classification.card, Classification.auto_class)
    assert "https://example.org/a.csv" in card and "hunter2" not in card

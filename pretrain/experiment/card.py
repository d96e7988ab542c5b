"""A model card is the README.md of an exported model. It is meant to be published, so local paths are shortened."""

import math
import re
from dataclasses import dataclass
from pathlib import Path, PurePath
from string import Template
from typing import Any

import yaml
from safetensors import safe_open

from pretrain import files
from pretrain.config.finetune_flags import flags_of_other_tasks
from pretrain.config.paths import split_sources
from pretrain.experiment import layout
from pretrain.experiment.card_settings import used_settings
from pretrain.experiment.metrics import number, read_rows
from pretrain.redaction import redacted
from pretrain.text import one_line

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_SCORE_NAMES = {"f1": "F1", "mse": "MSE", "spearman": "Spearman", "pearson": "Pearson", "mrr": "MRR"}
_SCORE_NAMES |= {
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeL": "ROUGE-L",
    "rougeLsum": "ROUGE-Lsum",
    "ndcg": "nDCG",
}
_PERCENTAGES = ("accuracy", "precision", "recall", "f1", "exact_match")
_TRAINING_SCORES = {"loss": "Training loss", "tokens": "Tokens seen"}
_TEXT, _PAIR = '"Put your own text here."', '{"text": "Put the first text here.", "text_pair": "And the second here."}'
_DATA_FLAGS = {"dataset": "Training data", "dataset_config": "Configuration", "validation_dataset": "Validation data"}


@dataclass(frozen=True)
class CardText:
    """A task describes its kind of model with these words."""

    noun: str
    pipeline: str
    example: str  # Python that uses `pipe`; $input stands for a text, or for a pair if the model takes pairs
    note: str = "Losses are in nats per predicted token."
    validation_note: str = ""
    has_pipeline: bool = True  # if not, `pipeline` is only the hub's tag, and `example` loads the model itself
    loading: str = "`AutoTokenizer` and `$auto_class` load it too; none of this needs `pretrain`."


def model_card(folder: Path, run: Path, step: int, text: CardText, auto_class: str) -> str:
    """Describe the model in `folder`, which is the run's as it was after `step`."""
    config = files.read_json(folder / "config.json")
    flags = used_settings(run, config["vocab_size"], is_masked=text.pipeline == "fill-mask")
    flags = {name: value for name, value in flags.items() if name not in flags_of_other_tasks(flags.get("task"))}
    takes_pairs = len(config.get(layout.INPUTS, {}).get("text_columns", ())) == 2
    example = Template(text.example).safe_substitute(input=_PAIR if takes_pairs else _TEXT)
    length = config.get(layout.INPUTS, {}).get("max_seq_length") if text.pipeline == "text-classification" else None
    options = 'model="path/to/this/folder"' + (f", truncation=True, max_length={length}" if length else "")
    opening = f'from transformers import pipeline\n\npipe = pipeline("{text.pipeline}", {options})\n'
    is_pretrained = flags.get("init_from") and not flags.get("random_init")
    origin = f"from {_shown('init_from', flags['init_from'])}" if is_pretrained else "from scratch"
    if flags.get("fork_from"):
        origin = f"from step {flags['fork_step']:,} of the run {_shown('fork_from', flags['fork_from'])}"
    data = [f"- {label}: {_shown(name, flags[name])}" for name, label in _DATA_FLAGS.items() if flags.get(name)]
    if fraction := flags.pop("validation_fraction", None):
        data.append(f"- Validation data: its validation split or, without one, up to {100 * fraction:g}% held out")
    settings = [(code_span(name), _shown(name, value)) for name, value in flags.items()]
    sections = [
        f"---\n{yaml.safe_dump(_metadata(flags, text.pipeline), sort_keys=False)}---",
        f"# {code_span(run.resolve().name)}",
        f"A {text.noun}, trained {origin} for {step:,} {'step' if step == 1 else 'steps'} with `pretrain`. "
        f"It is a {code_span(config['model_type'])} model with {_parameter_count(folder):,} parameters and a "
        f"vocabulary of {config['vocab_size']:,} tokens.",
        "## Use",
        f"```python\n{opening if text.has_pipeline else ''}{example}\n```",
        Template(text.loading).safe_substitute(auto_class=auto_class),
        *_labels(config, _scores_by_label((folder, run / layout.BEST_MODEL), step)),
        "## Data",
        "\n".join(data) or "Not recorded.",
        "## Scores",
        _scores(read_rows(run), step, text, "sampled_vocabulary" in flags),
        "## Code",
        _git_state(run),
        "## Settings",
        markdown_table(("Flag", "Value"), settings),
    ]
    return "\n\n".join(sections) + "\n"


def _parameter_count(folder: Path) -> int:
    """Count from the headers of the weights' files, which hold tied weights once."""
    count = 0
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "numpy") as weights:
            count += sum(math.prod(weights.get_slice(name).get_shape()) for name in weights.keys())  # noqa: SIM118
    return count


def _scores_by_label(folders: tuple[Path, ...], step: int) -> dict[str, dict[str, float]]:
    """Only a model that was the best when it was validated has these."""
    stored = (files.read_json(path) for folder in folders if (path := folder / layout.SCORES).is_file())
    return next((scores.get("labels") or {} for scores in stored if scores["step"] == step), {})


def _labels(config: dict[str, Any], by_label: dict[str, dict[str, float]]) -> list[str]:
    names = config.get("id2label", {})
    if layout.INPUTS not in config or list(names.values()) in ([], ["score"]):
        return []
    parts = [
        "## Labels",
        "In the order of their ids: " + ", ".join(code_span(names[x]) for x in sorted(names, key=int)),
    ]
    if by_label:
        measures = list(next(iter(by_label.values())))
        rows = [(code_span(label), *(_formatted(x, scores[x]) for x in measures)) for label, scores in by_label.items()]
        parts += ["On the validation data:", markdown_table(("Label", *(_score_name(x) for x in measures)), rows)]
    return parts


def _metadata(flags: dict[str, Any], pipeline: str) -> dict[str, Any]:
    """Build the front matter. The Hugging Face hub refuses a data set or base model that is not a hub name."""
    metadata: dict[str, Any] = {"library_name": "transformers", "pipeline_tag": pipeline, "tags": ["pretrain"]}
    sources = split_sources(flags.get("dataset", "sample"))
    if datasets := [name for name in sources if _is_hub_name(name) and name != "sample"]:
        metadata["datasets"] = datasets
    if _is_hub_name(flags.get("init_from")) and not flags.get("random_init"):
        metadata["base_model"] = flags["init_from"]
    return metadata


def _scores(rows: list[dict[str, Any]], step: int, text: CardText, is_sampled: bool) -> str:
    training: dict[str, Any] = next((row for row in reversed(rows) if "loss" in row and row["step"] <= step), {})
    validation: dict[str, Any] = next((row for row in reversed(rows) if "val_loss" in row and row["step"] == step), {})
    names = {key: f"Validation {_score_name(key.removeprefix('val_'))}" for key in validation if key.startswith("val_")}
    scores = [
        (label, _formatted(key, value), f"{row['step']:,}")
        for row, labels in ((validation, names), (training, _TRAINING_SCORES))
        for key, label in labels.items()
        if (value := number(row, key)) is not None
    ]
    if not scores:
        return "None were logged by this step."
    notes = [text.note, text.validation_note if validation else ""]
    notes += ["The training loss is an estimate by sampled softmax."] if is_sampled and training else []
    return f"{markdown_table(('Score', 'Value', 'Step'), scores)}\n\n{' '.join(filter(None, notes))}"


def _score_name(key: str) -> str:
    return " ".join(_SCORE_NAMES.get(word, word) for word in key.split("_"))


def _formatted(key: str, value: float) -> str:
    if key.endswith(("tokens", "support")):
        return f"{value:,.0f}"
    if key.endswith(_PERCENTAGES):
        return f"{value:.2%}"
    return f"{value:,.2f}" if key.endswith("perplexity") else f"{value:.4f}"


def _git_state(run: Path) -> str:
    commit, diff = run / layout.GIT_HASH, run / layout.GIT_DIFF
    head = commit.read_bytes().decode(errors="replace").strip() if commit.is_file() else ""
    if not head:
        return "No git commit was recorded."
    changed = diff.is_file() and diff.stat().st_size > 0
    changes = ", with the uncommitted changes in the run's `gitdiff.log`" if changed else ""
    return f"Git commit {code_span(head)}{changes}."


def _is_hub_name(value: Any) -> bool:
    return isinstance(value, str) and _HUB_NAME.fullmatch(value) is not None


def _shown(name: str, value: Any) -> str:
    value = redacted(str(value))  # an earlier release may have stored a part of a query
    parts = split_sources(value) if name.endswith("dataset") else [value]
    return code_span(", ".join(one_line(PurePath(part).name if part.startswith("/") else part) for part in parts))


def code_span(text: str) -> str:
    """Make a code span, which shows any text literally."""
    text = one_line(text) or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"


def markdown_table(header: tuple[str, ...], rows: list[Any]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)

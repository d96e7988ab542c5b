"""The README.md of an exported model. It is meant to be published, so local paths are cut to their last part."""

import re
from pathlib import Path, PurePath
from typing import Any

import yaml

from pretrain import files
from pretrain.config.paths import split_sources
from pretrain.experiment.metrics import number, read_rows
from pretrain.experiment.overview import INCIDENTAL_FLAGS
from pretrain.experiment.text import one_line

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_SCORES = {
    "val_loss": ("Validation loss", "{:.4f}"),
    "val_perplexity": ("Validation perplexity", "{:,.2f}"),
    "val_accuracy": ("Validation accuracy", "{:.2%}"),
    "val_f1": ("Validation F1", "{:.2%}"),
    "loss": ("Training loss", "{:.4f}"),
    "tokens": ("Tokens seen", "{:,.0f}"),
}
_DATA_FLAGS = {
    "dataset": "Training data",
    "dataset_config": "Configuration",
    "validation_dataset": "Validation data",
}
_MASKING_FLAGS = ("mask_prob", "random_replace_prob", "unmask_replace_prob", "whole_word_masking")
_MASKED_USE = """fill = pipeline("fill-mask", model="path/to/this/folder")
print(fill(f"The capital of France is {fill.tokenizer.mask_token}."))"""
_CAUSAL_USE = """generate = pipeline("text-generation", model="path/to/this/folder")
print(generate("The capital of France is", max_new_tokens=20))"""
_LABELLING_USE = """label = pipeline("{}", model="path/to/this/folder")
print(label("Where is Paris?"))"""
# What a model is called, its pipeline, and the end of its Auto class's name.
_KINDS = {
    "masked": ("masked language model", "fill-mask", "MaskedLM"),
    "causal": ("causal language model", "text-generation", "CausalLM"),
    "classification": ("text classifier", "text-classification", "SequenceClassification"),
    "tagging": ("word tagger", "token-classification", "TokenClassification"),
}


def model_card(run: Path, step: int) -> str:
    """Describe the run's model as it was after `step`."""
    hparams = files.read_json(run / "hparams.json")
    kind = hparams.get("task") or ("causal" if hparams.get("arch") == "gpt2" else "masked")
    noun, pipeline, head = _KINDS[kind]
    use = {"masked": _MASKED_USE, "causal": _CAUSAL_USE}.get(kind, _LABELLING_USE.format(pipeline))
    flags = {name: value for name, value in hparams.items() if name not in INCIDENTAL_FLAGS and value is not None}
    if hparams.get("task"):
        flags = {name: value for name, value in flags.items() if name not in _MASKING_FLAGS}
    is_pretrained = flags.get("init_from") and not flags.get("random_init")
    origin = f"from {_shown('init_from', flags['init_from'])}" if is_pretrained else "from scratch"
    data = [(label, _shown(name, flags[name])) for name, label in _DATA_FLAGS.items() if flags.get(name)]
    settings = [(_code(name), _shown(name, value)) for name, value in flags.items()]
    sections = [
        f"---\n{yaml.safe_dump(_metadata(flags, pipeline), sort_keys=False)}---",
        f"# {_code(run.resolve().name)}",
        f"A {noun}, trained {origin} for {step:,} {'step' if step == 1 else 'steps'} with `pretrain`.",
        "## Use",
        f"```python\nfrom transformers import pipeline\n\n{use}\n```",
        f"`AutoTokenizer` and `AutoModelFor{head}` load it too; none of this needs `pretrain`.",
        "## Data",
        "\n".join(f"- {label}: {value}" for label, value in data) or "Not recorded.",
        "## Scores",
        _scores(read_rows(run), step, kind),
        "## Code",
        _git_state(run),
        "## Settings",
        _table(("Flag", "Value"), settings),
    ]
    return "\n\n".join(sections) + "\n"


def _metadata(flags: dict[str, Any], pipeline: str) -> dict[str, Any]:
    """What the Hugging Face hub reads. It refuses a data set or base model that is not a hub name."""
    metadata: dict[str, Any] = {
        "library_name": "transformers",
        "pipeline_tag": pipeline,
        "tags": ["pretrain"],
    }
    sources = split_sources(flags.get("dataset", "sample"))
    if datasets := [name for name in sources if _is_hub_name(name) and name != "sample"]:
        metadata["datasets"] = datasets
    if _is_hub_name(flags.get("init_from")) and not flags.get("random_init"):
        metadata["base_model"] = flags["init_from"]
    return metadata


def _scores(rows: list[dict[str, Any]], step: int, kind: str) -> str:
    training: dict[str, Any] = next((row for row in reversed(rows) if "loss" in row and row["step"] <= step), {})
    validation: dict[str, Any] = next((row for row in reversed(rows) if "val_loss" in row and row["step"] == step), {})
    scores = [
        (label, form.format(value), f"{row['step']:,}")
        for row in (validation, training)
        for key, (label, form) in _SCORES.items()
        if (value := number(row, key)) is not None
    ]
    if not scores:
        return "None were logged by this step."
    note = f"Losses are in nats per {'row' if kind == 'classification' else 'predicted token'}."
    if validation and kind == "masked":
        note += " Validation masks a fixed 15% of the tokens, and scores those alone."
    return f"{_table(('Score', 'Value', 'Step'), scores)}\n\n{note}"


def _git_state(run: Path) -> str:
    commit, diff = run / "githash.log", run / "gitdiff.log"
    head = commit.read_bytes().decode(errors="replace").strip() if commit.is_file() else ""
    if not head:
        return "No git commit was recorded."
    changed = diff.is_file() and diff.stat().st_size > 0
    changes = ", with the uncommitted changes in the run's `gitdiff.log`" if changed else ""
    return f"Git commit {_code(head)}{changes}."


def _is_hub_name(value: Any) -> bool:
    return isinstance(value, str) and _HUB_NAME.fullmatch(value) is not None


def _shown(name: str, value: Any) -> str:
    parts = split_sources(value) if name.endswith("dataset") else [value]
    return _code(", ".join(one_line(PurePath(part).name if str(part).startswith("/") else part) for part in parts))


def _code(text: str) -> str:
    """A code span, which shows any text literally."""
    text = one_line(text) or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"


def _table(header: tuple[str, ...], rows: list[Any]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)

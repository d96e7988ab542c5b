"""These commands put a finished model to use."""

import os
from dataclasses import dataclass
from typing import Any, Literal

from pretrain.commands import Command, parsed, print_json, printing_json
from pretrain.config.finetune_flags import PREDICTION_OVERRIDES
from pretrain.config.paths import cache_folder
from pretrain.config.spec import at_least, flag, parse_values, specs_of
from pretrain.data.labelled.columns import ColumnRequest
from pretrain.data.sources import open_for_evaluation
from pretrain.distributed.openmp import yielding_busy_cores
from pretrain.errors import UsageError
from pretrain.inference.bm25 import is_bm25
from pretrain.inference.evaluation import NAMES, EvaluateFlags, evaluation_class
from pretrain.inference.evaluation.retrieval import Retrieval
from pretrain.inference.io import StreamFlags, opened
from pretrain.text import one_line


@yielding_busy_cores()
def evaluate(model: str, **values: Any) -> dict[str, Any]:
    flags = parsed(EvaluateFlags, values)
    given = [name for name, value in parse_values(EvaluateFlags, values).items() if value is not None]
    if is_bm25(model) and flags.task != "retrieval":
        raise UsageError("BM25 only searches; give --task retrieval")
    scores = _task_scores(model, flags.task, flags, given) if flags.task else _loss(model, flags)
    print_json(scores)
    return scores


def _task_scores(model: str, task: str, flags: EvaluateFlags, given: list[str]) -> dict[str, Any]:
    kind = evaluation_class(task)
    kind.check_given(task, given)
    if is_bm25(model):
        return Retrieval(flags).run_bm25(flags.device)
    evaluation = kind(flags)

    from pretrain.model.loading.pretrained import StoredModel

    stored = StoredModel(model, any_kind=True).checked()
    evaluation.check(stored)
    return evaluation.run(stored, flags.device)


def _loss(model: str, flags: EvaluateFlags) -> dict[str, Any]:
    if flags.text_pair_column or flags.label_column:
        raise UsageError(f"Pairs and their scores need a --task; choose from {', '.join(NAMES)}")
    for name in (name for name in Retrieval.own_flags if getattr(flags, name) != getattr(EvaluateFlags, name)):
        raise UsageError(f"--{name} is for a search; give --task retrieval too")
    sources, cache = open_for_evaluation(flags), cache_folder(flags.cache_dir)

    from pretrain.inference.language_model import LoadedLanguageModel

    loaded = LoadedLanguageModel(model, flags.device)
    return loaded.evaluate(sources, flags.max_seq_length, flags.max_validation_documents, cache)


@dataclass(frozen=True)
class FillFlags:
    """Filling"""

    top: int = flag(5, "How many words to show for each mask.", at_least(1))
    device: str = flag("auto", "cpu, cuda or cuda:N; auto takes a GPU if there is one.")


def fill(model: str, text: str, **values: Any) -> None:
    from pretrain.inference.language_model import LoadedLanguageModel

    flags = parsed(FillFlags, values)
    answers = LoadedLanguageModel(model, flags.device).fill(text, flags.top)
    for number, words in enumerate(answers, 1):
        if len(answers) > 1:
            print(f"mask {number}")
        for word, probability in words:
            print(f"{probability:7.2%}  {one_line(word)}")


@dataclass(frozen=True)
class PredictFlags(PREDICTION_OVERRIDES, StreamFlags):
    """Prediction"""

    text_pair_column: str | None = flag(None, "Column of a pair's second text; else as in fine-tuning.")


@yielding_busy_cores()
def predict(model: str | os.PathLike[str], **flags: Any) -> dict[str, Any]:
    """Write a JSON line of labels to `output` for each row of `dataset`. Takes the flags of `pretrain predict --help`.

    Returns the counts of `rows` and of `truncated` texts, and the `output`'s path.
    """
    settings = parsed(PredictFlags, flags)
    sources, output = opened(settings)

    from pretrain.inference.predict import Predictor

    overrides = {name: getattr(settings, name) for name in specs_of(PREDICTION_OVERRIDES)}
    predictor = Predictor(os.fspath(model), settings.device, settings.max_seq_length, overrides)
    return predictor.write(sources, output, ColumnRequest(False, settings.text_column, settings.text_pair_column))


@dataclass(frozen=True)
class EmbedFlags(StreamFlags):
    """Vectors"""

    pooling: Literal["auto", "mean", "first", "none"] = flag(
        "auto", "auto follows a sentence-transformers folder, or is mean; none writes each token and its vector."
    )
    layers: str = flag("-1", "0 is the embeddings and -1 the last; several, with commas, are put side by side.")
    prompt: str | None = flag(None, "Text before each row, or none; else the model's default.", keeps_none=True)
    dimensions: int | None = flag(None, "Keep only the first of them, as for a Matryoshka model.", at_least(1))


@yielding_busy_cores()
def embed(model: str | os.PathLike[str], **flags: Any) -> dict[str, Any]:
    """Write a vector to `output` for each row of `dataset`. Takes the flags of `pretrain embed --help`.

    Returns the counts of `rows` and of `truncated` texts, the array's `shape`, and the `output`'s path.
    """
    settings = parsed(EmbedFlags, flags)
    sources, output = opened(settings)

    from pretrain.inference.embed import Embedder
    from pretrain.model.loading.pretrained import StoredModel

    stored = StoredModel(os.fspath(model), any_kind=True).checked()
    vectors = (settings.pooling, settings.layers, settings.prompt, settings.dimensions)
    embedder = Embedder(stored, settings.device, settings.max_seq_length, *vectors)
    return embedder.write(sources, output, settings.text_column)


EVALUATE = Command("Score a model on a text, or on a task that needs no training.", EvaluateFlags, evaluate, ("MODEL",))
FILL = Command("Show the likeliest words for each <mask> in a text.", FillFlags, fill, ("MODEL", "TEXT"))
PREDICT = Command("Write a fine-tuned model's answer for each row.", PredictFlags, printing_json(predict), ("MODEL",))
EMBED = Command("Write a vector for each row, as a NumPy file.", EmbedFlags, printing_json(embed), ("MODEL",))

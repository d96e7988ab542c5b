"""Extractive question answering finds the span of a context that answers a question, as in SQuAD, or finds none."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.config.finetune_flags import ANSWER_FLAGS, FinetuneFlags, LabelledFlags
from pretrain.data.labelled.items import Item, LabelledData
from pretrain.data.labelled.questions import QuestionReader
from pretrain.distributed.context import DistContext
from pretrain.experiment import layout
from pretrain.experiment.card import CardText
from pretrain.model.heads.classifier import AnswerExtractor
from pretrain.tasks.base import EvalResult
from pretrain.tasks.base.finetuning import NO_LABELS, VALIDATION_TOKENS, Finetuning, LogitsOf, own_groups
from pretrain.tasks.base.prediction import LogitsPredictor, tokens_at_once
from pretrain.tasks.question_answering.answers import answers, best_spans, place_in_raw_text, squad_scores, trimmed
from pretrain.tasks.question_answering.windows import WindowEncoder, Windows

_EXAMPLE = '''import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")
model = AutoModelForQuestionAnswering.from_pretrained("path/to/this/folder")
settings = model.config.finetuning_inputs


@torch.no_grad()
def answer(question, context):
    """Find the best span, or "" if there is none. A long context is read in overlapping windows."""
    pair = tokenizer(question, context, return_offsets_mapping=True, verbose=False)
    offsets, places = pair.pop("offset_mapping"), [n for n, x in enumerate(pair.sequence_ids()) if x == 1]
    before, after = places[0], places[-1] + 1
    room = settings["max_seq_length"] - len(offsets) + len(places)
    step, spans, none = room - min(128, room // 2), [], []
    for first in range(0, max(1, len(places) - room + step), step):
        own = places[first : first + room]
        kept = [*range(before), *own, *range(after, len(offsets))]
        output = model(**{name: torch.tensor(values)[None, kept] for name, values in pair.items()})
        starts, ends = output.start_logits[0].tolist(), output.end_logits[0].tolist()
        none.append(starts[0] + ends[0])
        for i in range(len(own)):
            for j in range(i, min(len(own), i + settings["max_answer_length"])):
                spans.append((starts[before + i] + ends[before + j], offsets[own[i]][0], offsets[own[j]][1]))
    (score, start, end), threshold = max(spans), settings["no_answer_threshold"]
    return "" if threshold is not None and min(none) - score > threshold else context[start:end].strip()


print(answer("Put the question here.", "And its context here."))'''


class _Predictor(LogitsPredictor):
    flags = ANSWER_FLAGS
    encoder: WindowEncoder

    @torch.no_grad()
    def logits(self, items: Sequence[Item]) -> Tensor:
        """A model from elsewhere may find no answer, since nothing says whether it has learnt to."""
        examples, longest = self.encoder.encode(items), self._inputs.get("max_answer_length")
        spans = np.empty((len(examples), 6))
        for group in examples.groups(tokens_at_once(self._device)):
            logits, windows = self._model(examples.batch(group), predict=True), [examples.windows[x] for x in group]
            spans[group] = best_spans(logits, windows, longest or FinetuneFlags.max_answer_length)
        return torch.from_numpy(answers(spans, examples.windows, self._inputs.get("no_answer_threshold", 0.0)))


class QuestionAnswering(Finetuning):
    auto_class = "AutoModelForQuestionAnswering"
    reader, encoder, module, predictor = QuestionReader, WindowEncoder, AnswerExtractor, _Predictor
    item_noun, has_labels = "questions", False
    logged_metrics = compared_metrics = ("exact_match", "f1")
    card = CardText(
        "question answering model",
        "question-answering",
        _EXAMPLE,
        note="Losses are in nats per window, for the start or the end of its answer.",
        has_pipeline=False,
        loading="None of this needs `pretrain`.",
    )
    _validation: Windows

    @classmethod
    def read(cls, flags: LabelledFlags, is_version_1: bool = False) -> LabelledData:
        return replace(super().read(flags), labels=NO_LABELS)

    @classmethod
    def recognises(cls, config: Any) -> bool:
        return cls.has_head(config)

    @classmethod
    def recorded_inputs(cls, config: Any, items: Sequence[Item], flags: FinetuneFlags) -> dict[str, Any]:
        """A model that has seen only questions with an answer always gives one."""
        threshold = flags.no_answer_threshold
        if threshold is None and not all(item.labels for item in items):
            threshold = 0.0
        return {"max_answer_length": flags.max_answer_length, "no_answer_threshold": threshold}

    def targets(self, items: Sequence[Item]) -> np.ndarray:
        """They depend on the windows, so the encoder finds them."""
        return np.empty(0, np.int64)

    @staticmethod
    def loss(logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets, reduction="sum") / 2

    def loss_of_guessing(self) -> float:
        return math.log(self._training.lengths.max())

    def validate(self, model: Any, ctx: DistContext, fraction: float) -> EvalResult:
        examples, inputs, own = self._validation, getattr(self.spec.config, layout.INPUTS), []
        for group in own_groups(examples.groups(VALIDATION_TOKENS), ctx):
            logits = model(examples.batch(group), predict=True).cpu()
            found = best_spans(logits, [examples.windows[x] for x in group], inputs["max_answer_length"])
            own.append((group, found, float(self.loss(logits, torch.from_numpy(examples.targets[group])))))
        spans, loss = np.empty((len(examples), 6)), 0.0
        for group, found, summed in (x for part in ctx.all_gather(own)[:: ctx.tensor_size] for x in part):
            spans[group], loss = found, loss + summed
        chosen = answers(spans, examples.windows, inputs["no_answer_threshold"])
        return self._result(loss / len(examples), self.scores(self._data.validation, chosen))

    def scores(self, items: Sequence[Item], logits: np.ndarray) -> dict[str, Any]:
        """Take each item's start and end."""
        guesses = [item.texts[1][int(row[0]) : int(row[1])] for item, row in zip(items, logits, strict=True)]
        return squad_scores([item.labels for item in items], guesses)

    @staticmethod
    def predictions(items: Sequence[Item], logits_of: LogitsOf, labels: Sequence[str]) -> Iterator[dict[str, Any]]:
        for item, (first, last, probability) in zip(items, logits_of(items).tolist(), strict=True):
            start, end = trimmed(item.texts[1], int(first), int(last)) if all(item.texts) else (0, 0)
            start, end = (place_in_raw_text(item, start), place_in_raw_text(item, end)) if end else (0, 0)
            chance = round(probability, 6) if all(item.texts) else None
            yield {"answer": (item.raw_text or "")[start:end], "start": start, "end": end, "probability": chance}


TASK = QuestionAnswering

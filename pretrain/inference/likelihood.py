"""A language model scores whole sentences. Its pretraining task says which sequences that takes."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F

from pretrain import tasks
from pretrain.batch import Batch, starts_of
from pretrain.data.labelled.examples import Examples
from pretrain.data.tokenization import Vocabulary
from pretrain.data.tokenization.encoder import BatchTokenizer
from pretrain.distributed.hardware import keeping_freed_memory, named_device
from pretrain.errors import RunFailed, UsageError
from pretrain.model.architectures import architecture_of
from pretrain.model.heads.language_model import logits
from pretrain.model.loading.hf_models import longest_input
from pretrain.model.loading.pretrained import StoredModel
from pretrain.model.packing import PackedBatch
from pretrain.tasks.base.prediction import tokens_at_once
from pretrain.terminal import ProgressBar

_WITH_LM_HEAD = ("ForMaskedLM", "ForCausalLM", "LMHeadModel", "ForPreTraining")
_LOGITS_PER_TOKEN = 2**13  # bounds the logits of a batch, whatever the vocabulary


class SentenceScorer:
    def __init__(self, stored: StoredModel, sentences: Sequence[tuple[str, str]], max_length: int | None) -> None:
        """Encode the sentences, each given with its place, and refuse what the model can't score."""
        stored.require_language_model()
        classes = stored.config.architectures
        if classes and not any(name.endswith(_WITH_LM_HEAD) for name in classes):
            raise UsageError(
                f"{stored.what} is a {classes[0]}, which has no language-model head to score sentences with; give "
                "the pretrained model that it was made from"
            )
        self._stored, self._task = stored, tasks.pretraining_task(stored.config)
        self._vocabulary = Vocabulary.of(stored.tokenizer)
        encoded = BatchTokenizer(stored.tokenizer)([text for _, text in sentences])
        self._sentences = [tuple(ids.tolist()) for ids in np.split(encoded.ids, starts_of(encoded.lengths)[1:])]
        limit = stored.max_length(max_length) if max_length else longest_input(stored.config)
        for (place, _), ids in zip(sentences, self._sentences, strict=True):
            if not ids:
                raise UsageError(f"{place}: the tokenizer of {stored.location} drops a whole sentence; mend the row")
            sequence, _, _ = next(self._task.scored_sequences(self._vocabulary, ids))
            if len(sequence) > limit:
                raise UsageError(
                    f"{place}: a sentence has {len(sequence):,} tokens, but the limit is {limit:,}, and a cut one "
                    "can't be scored; shorten it or remove the row"
                )

    @torch.no_grad()
    def log_likelihoods(self, device_name: str) -> np.ndarray:
        """Score each distinct sentence once, so that those with the same tokens tie exactly."""
        device = named_device(device_name)
        model = self._stored.load(self._task.auto_class).to(device).eval()
        architecture = architecture_of(model.config)
        distinct = sorted(dict.fromkeys(self._sentences), key=len)
        sums = np.zeros(len(distinct))
        with keeping_freed_memory(), ProgressBar("Scoring sentences", len(distinct)) as progress:
            for owners, batch in self._batches(distinct, tokens_at_once(device)):
                packed = PackedBatch(batch, device)
                losses = F.cross_entropy(logits(model, architecture, packed), packed.targets, reduction="none")
                np.subtract.at(sums, owners, losses.cpu().numpy())
                progress.show(int(owners[-1]))
        if np.isnan(sums).any():
            raise RunFailed(f"{self._stored.what} gives scores that are not numbers; check its weights")
        by_sentence = dict(zip(distinct, sums, strict=True))
        return np.array([by_sentence[ids] for ids in self._sentences])

    def _batches(self, sentences: list[tuple[int, ...]], most_tokens: int) -> Iterator[tuple[np.ndarray, Batch]]:
        """Yield each batch with the number of the sentence that each of its targets belongs to."""
        most_rows = most_tokens * _LOGITS_PER_TOKEN // self._stored.config.vocab_size
        is_packed = architecture_of(self._stored.config) is not None
        waiting, tokens, rows = [], 0, 0
        for number, ids in enumerate(sentences):
            for sequence, places, targets in self._task.scored_sequences(self._vocabulary, ids):
                waiting.append((number, sequence, places, targets))
                tokens += len(sequence)
                rows += len(places if is_packed else sequence)  # a padded model has logits for every token
                if tokens >= most_tokens or rows >= most_rows:
                    yield _joined(waiting)
                    waiting, tokens, rows = [], 0, 0
        if waiting:
            yield _joined(waiting)


def _joined(parts: list[tuple[int, list[int], list[int], list[int]]]) -> tuple[np.ndarray, Batch]:
    numbers, sequences, places, targets = zip(*parts, strict=True)
    examples = Examples(list(sequences), list(places), [], np.fromiter(chain.from_iterable(targets), np.int64))
    return np.repeat(numbers, examples.counts), examples.batch(np.arange(len(examples)))

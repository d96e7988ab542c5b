"""A trained language model is scored on a text, or fills in its masks, without an engine."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from loguru import logger

from pretrain import files, tasks
from pretrain.batch import Batch
from pretrain.data.cache import CachedSource, tokenised
from pretrain.data.pipeline import validation_set
from pretrain.data.reading import Source
from pretrain.data.tokenization import Vocabulary
from pretrain.distributed.hardware import named_device
from pretrain.errors import UsageError
from pretrain.model.heads.language_model import LanguageModel, logits
from pretrain.model.loading.hf_models import longest_input
from pretrain.model.loading.pretrained import StoredModel
from pretrain.tasks.base.pretraining import mean_scores, summed_scores, tokens_at_once
from pretrain.terminal import ProgressBar


class LoadedLanguageModel:
    def __init__(self, name: str, device: str) -> None:
        self._device, self._stored = named_device(device), StoredModel(name)
        self._task, self._tokenizer = tasks.pretraining_task(self._stored.config), self._stored.tokenizer
        self._model = LanguageModel(self._stored.load(self._task.auto_class).to(self._device)).eval()

    @torch.no_grad()
    def evaluate(self, sources: list[Source], max_length: int | None, documents: int, cache: Path) -> dict[str, Any]:
        """Score at most this many documents, with validation's fixed masks and, for a run, its length."""
        if flags := self._stored.run_flags:
            max_length = max_length or flags.max_seq_length
        length, objective = (
            self._stored.max_length(max_length),
            self._task.objective(Vocabulary.of(self._tokenizer)),
        )
        texts = [tokenised(source, self._tokenizer, False, cache) for source in sources]
        validation = validation_set([text.documents for text in texts], objective, length, documents)
        assert validation, "a source without text is refused when it is read"
        tokens = tokens_at_once(self._device, self._stored.config.vocab_size, self._task.objective)
        batches, sums = list(validation.batches(tokens)), np.zeros(3)
        with ProgressBar("Evaluating", len(batches)) as progress:
            for done, batch in enumerate(batches, 1):
                sums += summed_scores(self._model, [batch])
                progress.show(done)
        counts = {"documents": validation.documents, "predicted_tokens": int(sums[2])}
        return mean_scores(*sums.tolist()) | counts | self._describe_tokenizer(texts)

    def _describe_tokenizer(self, texts: list[CachedSource]) -> dict[str, Any]:
        """A loss is per token, so it says which tokens it is of."""
        name = files.digest(sorted(self._tokenizer.get_vocab()))[:8]
        size, tokens = (sum(text.summary[key] for text in texts) for key in ("text_bytes", "text_tokens"))
        logger.info(
            f"The loss is per token of the tokenizer {name}, which has {len(self._tokenizer):,} tokens and takes "
            f"{size / tokens:.2f} bytes of this text for each; it can't be compared where the tokenizers differ"
        )
        return {"tokenizer": name, "bytes_per_token": size / tokens}

    @torch.no_grad()
    def fill(self, text: str, top: int) -> list[list[tuple[str, float]]]:
        """Return the likeliest words for each mask, with their probabilities."""
        tokenizer, longest = self._tokenizer, longest_input(self._stored.config)
        ids, predicted = self._task.prompt(tokenizer, text.replace("[MASK]", "<mask>"))
        if not len(predicted):
            raise UsageError('The text has no <mask>; put one where a word is wanted, as in "Paris is the <mask>."')
        if len(ids) > longest:
            raise UsageError(f"The text has {len(ids)} tokens, but the model takes {longest}; shorten it")
        packed = self._model.pack(Batch(ids, np.array([len(ids)]), predicted, predicted))
        scores = logits(self._model.hf_model, self._model.architecture, packed).softmax(-1)[:, : len(tokenizer)]
        best = scores.topk(min(top, scores.shape[1]))
        return [
            [(tokenizer.decode([token]).strip(" "), value) for token, value in zip(tokens, values, strict=True)]
            for tokens, values in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]

"""A model's vector for each row of its input is written as a NumPy file."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from loguru import logger

from pretrain.batch import starts_of
from pretrain.data.labelled.columns import ColumnRequest
from pretrain.data.labelled.examples import Examples
from pretrain.data.labelled.items import ItemReader
from pretrain.data.reading import Source
from pretrain.errors import UsageError
from pretrain.inference.io import checked_output, chunks, json_line, replacing_file
from pretrain.inference.sentence_vectors import SentenceEncoder
from pretrain.model.loading.pretrained import StoredModel
from pretrain.model.loading.vector_settings import VectorSettings, require_dense, vector_settings


class Embedder:
    def __init__(
        self,
        stored: StoredModel,
        device: str,
        max_length: int | None,
        pooling: str,
        layers: str,
        prompt: str | None = None,
        dimensions: int | None = None,
    ) -> None:
        """The `auto` pooling of the last layer follows a sentence-transformers folder. Otherwise it is the mean."""
        numbers = _layer_numbers(layers, stored.config.num_hidden_layers)
        if pooling == "auto" and numbers == [stored.config.num_hidden_layers]:
            require_dense(stored)
            settings = vector_settings(stored, max_length)
        else:
            stored.require_language_model()
            settings = VectorSettings(stored.max_length(max_length), "mean" if pooling == "auto" else pooling)
        self._tokenizer, self._by_token = stored.tokenizer, pooling == "none"
        if prompt:
            settings = settings.with_default_prompt(prompt)
        elif not settings.prompt() and any(own := [settings.prompt("query"), settings.prompt("document")]):
            logger.info("No --prompt is given; the model's own are {!r} for queries and {!r} for passages", *own)
        self._model = SentenceEncoder(stored, device, replace(settings, dimensions=dimensions), numbers)

    def write(self, sources: Sequence[Source], output: Path, text_column: str | None) -> dict[str, Any]:
        reader, encoder = ItemReader(ColumnRequest(False, text_column, trained_on=("text",))), self._model.encoder
        tokens_path = checked_output(output.with_suffix(".tokens.jsonl"), sources) if self._by_token else None
        rows = vectors = 0
        with ExitStack() as stack:
            tokens_file = stack.enter_context(replacing_file(tokens_path)) if tokens_path else None
            file = stack.enter_context(replacing_file(output))
            self._write_header(file, 0)
            for items in chunks(reader, sources, "Embedding"):
                if tokens_file:
                    found = self._model.vectors(examples := self._model.examples(items))
                    self._write_tokens(tokens_file, examples, vectors)
                else:
                    found = self._model(items)
                file.write(found.data)
                rows, vectors = rows + len(items), vectors + len(found)
            self._write_header(file, vectors)
        encoder.warn_of_truncation()
        result = {"rows": rows, "shape": [vectors, self._model.width], "truncated": encoder.truncated}
        return result | {"output": str(output)} | ({"tokens": str(tokens_path)} if tokens_path else {})

    def _write_header(self, file: BinaryIO, count: int) -> None:
        """NumPy pads a header so that its size doesn't change with the first dimension."""
        file.seek(0)
        header = {"descr": "<f4", "fortran_order": False, "shape": (count, self._model.width)}
        np.lib.format.write_array_header_1_0(file, header)

    def _write_tokens(self, file: BinaryIO, examples: Examples, before: int) -> None:
        tokens = self._tokenizer.convert_ids_to_tokens(examples.batch(np.arange(len(examples))).ids.tolist())
        for start, length in zip(starts_of(examples.lengths).tolist(), examples.lengths.tolist(), strict=True):
            file.write(json_line({"start": before + start, "tokens": tokens[start : start + length]}))


def _layer_numbers(text: str, count: int) -> list[int]:
    try:
        return [range(count + 1)[int(part)] for part in text.split(",")]
    except (ValueError, IndexError):
        raise UsageError(
            f"--layers {text} must be numbers from 0, the embeddings, to {count}, the last layer, or from -1 "
            "backwards; separate them with commas"
        ) from None

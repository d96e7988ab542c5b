"""A command's --output folder appears whole or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pretrain import files
from pretrain.config.paths import absolute, require_writable
from pretrain.errors import RunFailed, UsageError
from pretrain.experiment import layout
from pretrain.experiment.directory import RunDirectory

_TOKENIZER_FILES = {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"}
_VOCABULARY_FILES = {"vocab.json", "vocab.txt", "merges.txt", "added_tokens.json"}
_MODEL_FILES = {"config.json", "generation_config.json", "model.safetensors", layout.CARD, layout.SCORES}
_POOLING_FILES = {"modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling"}
_OUR_FILES = _TOKENIZER_FILES | _VOCABULARY_FILES | _MODEL_FILES | _POOLING_FILES
_WEIGHTS = "model.safetensors"
_OF_A_RUN = (layout.FINAL_MODEL, layout.BEST_MODEL, layout.TOKENIZER)


@contextmanager
def new_folder(output: str | None, marker: str) -> Iterator[Path]:
    """An earlier output of the same kind, known by its `marker` file, is replaced. Nothing else ever is."""
    if output is None:
        raise UsageError("--output DIR is missing; name the folder to write")
    folder = Path(absolute(output)).resolve()
    require_writable(folder, "--output")
    names = {path.name for path in folder.iterdir()} if folder.exists() else set()
    is_same_kind = marker in names and names <= _OUR_FILES and (_WEIGHTS in names) == (marker == "config.json")
    is_part_of_a_run = RunDirectory(folder.parent).exists and folder.name in _OF_A_RUN
    if names and (is_part_of_a_run or not is_same_kind):
        raise UsageError(f"--output {folder} holds other files, which would be lost; name a new or empty folder")
    try:
        with files.replacing_folder(folder) as draft:
            yield draft
    except OSError as error:
        # A failed copy of a folder lists every file's error, each as (source, destination, reason).
        reason = error.args[0][0][2] if isinstance(error, shutil.Error) else error.strerror or error
        raise RunFailed(f"--output {folder} can't be written: {reason}; make room there") from error

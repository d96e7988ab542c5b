"""Whether two tokenizers are the same, or one extends the other."""

from __future__ import annotations

import hashlib
import json
import tempfile
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pretrain.data.tokenization.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A Python tokenizer's normalisation is code, so it is known by what it does to this.
_PROBE = "The Café's  naïve\tdon't ÉCOLE Ｆｕｌｌ ﬁ 1234.5 中文，かな 한글 ไทย Привет @user http://a.b/c 🙂\nend"


def tokenizer_fingerprint(tokenizer: PreTrainedTokenizerBase) -> str:
    """A hex digest of all that decides a text's ids. Saving, loading and using the tokenizer don't change it."""
    added = [
        (id_, token.content, token.single_word, token.lstrip, token.rstrip, token.normalized)
        for id_, token in sorted(tokenizer.added_tokens_decoder.items())
    ]
    rules = _rust_rules(tokenizer) if tokenizer.is_fast else _python_rules(tokenizer)
    description = json.dumps([rules, added, astuple(Vocabulary.of(tokenizer))], sort_keys=True)
    return hashlib.sha256(description.encode()).hexdigest()


def first_changed_token(original: PreTrainedTokenizerBase, new: PreTrainedTokenizerBase) -> str | None:
    """The token with the lowest id that `new` moves or lacks; None when `new` only adds tokens."""
    new_ids = new.get_vocab()
    changed = [(id_, token) for token, id_ in original.get_vocab().items() if new_ids.get(token) != id_]
    return min(changed)[1] if changed else None


def _rust_rules(tokenizer: PreTrainedTokenizerBase) -> list[Any]:
    state = json.loads(tokenizer.backend_tokenizer.to_str())
    model = state["model"]
    if model["type"] == "Unigram":
        # Reading a score back from JSON can change its last bit.
        pieces, scores = zip(*model["vocab"], strict=True)
        model["vocab"] = [pieces, np.array(scores, np.float32).tobytes().hex()]
    return [state["normalizer"], state["pre_tokenizer"], model]


def _python_rules(tokenizer: PreTrainedTokenizerBase) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_vocabulary(folder, filename_prefix=None)
        files = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in Path(folder).iterdir()}
    return [type(tokenizer).__name__, tokenizer.get_vocab(), files, tokenizer.tokenize(_PROBE)]

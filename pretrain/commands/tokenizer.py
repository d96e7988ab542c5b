from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

from loguru import logger

from pretrain.commands import Command, parsed
from pretrain.commands.outputs import new_folder
from pretrain.config.flags import DataFlags, ReadingFlags
from pretrain.config.spec import at_least, flag


@dataclass(frozen=True)
class TokenizerFlags(ReadingFlags):
    """Tokenizer"""

    output: str | None = flag(None, "Folder to write; a tokenizer that is there already is replaced.")
    kind: Literal["bpe", "wordpiece", "unigram"] = flag("bpe", "The algorithm.")
    vocab_size: int = flag(DataFlags.vocab_size, "Size of the vocabulary.", at_least(8))


def tokenizer(**values: Any) -> None:
    from pretrain.data.sources import open_corpora
    from pretrain.data.tokenization import train_tokenizer

    flags = parsed(TokenizerFlags, values)
    documents = chain.from_iterable([corpus.train.documents() for corpus in open_corpora(flags)])
    with new_folder(flags.output, marker="tokenizer.json") as folder:
        trained = train_tokenizer(documents, flags.kind, flags.vocab_size)
        trained.save_pretrained(folder)
    logger.info(f"Wrote a {flags.kind} tokenizer of {len(trained):,} tokens; train with --tokenizer {flags.output}")


COMMAND = Command("Train a tokenizer on a corpus.", TokenizerFlags, tokenizer)

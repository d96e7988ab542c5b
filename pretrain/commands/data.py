"""These commands look at a corpus, and make it ready for training."""

import json
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, Literal

from loguru import logger

from pretrain import tasks
from pretrain.commands import Command, parsed, print_json
from pretrain.commands.outputs import new_folder
from pretrain.config import checks
from pretrain.config.finetune_flags import LabelledFlags, finetuning_task_names, refuse_flags_of_other_tasks, section
from pretrain.config.flags import DataFlags, Flags, ModelOverrides, ReadingFlags
from pretrain.config.levels import read_request
from pretrain.config.paths import cache_folder
from pretrain.config.spec import at_least, flag, parse_values, specs_of
from pretrain.data.cache import length_percentiles
from pretrain.data.labelled.dataset import read_splits
from pretrain.data.labelled.readers import READERS
from pretrain.data.masking import Masking, NextToken
from pretrain.data.pipeline import load_data
from pretrain.data.sampler import GlobalSampler
from pretrain.data.sources import open_corpora, tokenizer_for
from pretrain.data.tokenization import save_tokenizer, train_tokenizer
from pretrain.data.workers.flags import WorkerFlags
from pretrain.errors import UsageError

# Valid inside a JSON string, but many programs split lines at them, and a terminal obeys the control codes.
_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), 0x2028, 0x2029)}
_LABELLED = (
    "text_pair_column label_column summary_column summary_list negative_column ignore_columns label_names ignore_label "
    "choice_columns validation_dataset"
)


@dataclass(frozen=True)
class PreviewFlags(section("Labelled data", _LABELLED), ReadingFlags):  # type: ignore[misc]
    """Preview"""

    task: str | None = flag(None, "Print the examples of this fine-tuning task.", choices=finetuning_task_names())
    limit: int = flag(10, "How many documents or examples to print; 0 prints all.", at_least(0))
    streaming: bool = flag(False, "Read a hub data set without downloading it.")


def preview(**values: Any) -> None:
    flags = parsed(PreviewFlags, values)
    given = {name: getattr(flags, name) for name in parse_values(PreviewFlags, values)}
    records: Iterable[Any]
    if flags.task:
        records = _examples(flags.task, flags, given)
    elif labelled := [name for name in _LABELLED.split() if name in given]:
        raise UsageError(f"--{labelled[0]} is for labelled data; give --task too")
    else:
        records = chain.from_iterable(corpus.train.documents() for corpus in open_corpora(flags, flags.streaming))
    is_unicode = sys.stdout.encoding.lower().replace("-", "") == "utf8"
    for record in islice(records, flags.limit or None):
        print(json.dumps(record, ensure_ascii=not is_unicode).translate(_ESCAPES))


def _examples(task: str, flags: PreviewFlags, given: dict[str, Any]) -> Iterable[dict[str, Any]]:
    """Read and check all the data as fine-tuning does, and give the training split before any of it is held out."""
    if "dataset" not in given:
        raise UsageError("--dataset is missing; name the labelled data")
    if flags.streaming:
        raise UsageError("Fine-tuning reads all its data at once, so --task takes no --streaming; drop it")
    refuse_flags_of_other_tasks(task, given)
    settings = LabelledFlags(**{name: getattr(flags, name) for name in specs_of(LabelledFlags) if hasattr(flags, name)})
    reader = (READERS.get(task) or tasks.task_class(task).reader).for_finetuning(settings)
    most = reader.rows_in_memory if 0 < flags.limit <= (reader.rows_in_memory or 0) else None
    data = read_splits(reader, most)
    among = f" of the first {most:,}" if data.later_rows else ""
    logger.info(f"{len(data.training):,} example(s); {data.skipped:,} row(s){among} are skipped")
    return map(reader.record, data.training)


@dataclass(frozen=True)
class PrepareFlags(Flags, WorkerFlags):
    pass


def prepare(**values: Any) -> None:
    values = parse_values(PrepareFlags, values)
    asked = {name: values.pop(name) for name in specs_of(WorkerFlags) if name in values}
    if workers := (WorkerFlags(**asked) if asked else None):
        workers.require_executor("--workers")
    request = read_request(values)
    flags = request.flags()
    checks.check_alternatives(request.typed)
    checks.check_flags(flags)
    if flags.streaming:
        raise UsageError("--streaming tokenises while it trains, so there is nothing to prepare; drop the flag")
    cache, corpora = cache_folder(flags.cache_dir), open_corpora(flags)
    if flags.init_from:
        from pretrain.model.loading import model_init

        spec = model_init.from_pretrained(flags, ModelOverrides.of(request.given), corpora)
        flags, tokenizer = replace(flags, **spec.flag_values), spec.tokenizer
        objective = tasks.pretraining_task(spec.config).objective
    else:
        tokenizer = tokenizer_for(flags, corpora)
        # The tokens serve any architecture, and asking this one would import torch.
        cannot_mask = tokenizer.mask_token_id is None and "arch" not in request.given
        objective = NextToken if flags.arch == "gpt2" or cannot_mask else Masking
    data = load_data(flags.part(DataFlags), flags.seed, corpora, tokenizer, objective, workers)
    assert isinstance(data.sampler, GlobalSampler)

    template = data.objective.template(flags.max_seq_length)
    sizes = [template.count(source.summary["lengths"], flags.concatenate) for source in data.sources]

    def total(name: str) -> int:
        return sum(source.summary[name] for source in data.sources)

    print_json(
        {
            "documents": total("documents"),
            "sequences": sum(sequences for sequences, _ in sizes),
            "tokens": sum(tokens for _, tokens in sizes),
            "text_tokens": total("text_tokens"),
            "training_sequences": data.sampler.sequences,
            "training_tokens": data.sampler.tokens,
            "validation_documents": data.validation.documents if data.validation else 0,
            "length_percentiles": length_percentiles(data.sources),
            "unknown_share": total("unknown_tokens") / total("text_tokens"),
            "bytes_per_token": total("text_bytes") / total("text_tokens"),
            "blank_documents": total("blank_documents"),
            "bad_records": total("bad_records"),
            "cache": str(cache),
        }
    )


@dataclass(frozen=True)
class TokenizerFlags(ReadingFlags):
    """Tokenizer"""

    output: str | None = flag(None, "Folder to write; a tokenizer that is there already is replaced.")
    kind: Literal["bpe", "wordpiece", "unigram"] = flag("bpe", "The algorithm.")
    vocab_size: int = flag(DataFlags.vocab_size, "Size of the vocabulary.", at_least(8))


def tokenizer(**values: Any) -> None:
    flags = parsed(TokenizerFlags, values)
    documents = chain.from_iterable([corpus.train.documents() for corpus in open_corpora(flags)])
    with new_folder(flags.output, marker="tokenizer.json") as folder:
        trained = train_tokenizer(documents, flags.kind, flags.vocab_size)
        save_tokenizer(trained, folder)
    logger.info(f"Wrote a {flags.kind} tokenizer of {len(trained):,} tokens; train with --tokenizer {flags.output}")


PREVIEW = Command(
    "Print the documents, or a task's examples, as training reads them: JSON, one a line.", PreviewFlags, preview
)
PREPARE = Command(
    "Tokenise a corpus ahead of training, and describe it. Takes training's flags.", PrepareFlags, prepare
)
TOKENIZER = Command("Train a tokenizer on a corpus.", TokenizerFlags, tokenizer)

"""Fine-tuning takes the trainer's flags with other defaults, and a few of its own."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, make_dataclass
from typing import Any, Literal

from pretrain.config.flags import Flags, ReadingFlags
from pretrain.config.paths import modules_in
from pretrain.config.spec import Range, Resume, above, at_least, below_one, flag
from pretrain.errors import UsageError

_FREE, _BY_CONTENT = Resume.FREE, Resume.BY_CONTENT
_SHARED_BY_TASKS = ("base", "summarization")
_POWER = at_least(-10, up_to=10)
_BERT_LR, _BERT_WIDTH, _HIGHEST_LR = 5e-5, 768, 1e-3


def finetuning_task_names() -> tuple[str, ...]:
    """List the modules of pretrain.tasks that --task can name. Those that end in `_lm` are for pretraining."""
    return tuple(name for name in modules_in("tasks") if name not in _SHARED_BY_TASKS and not name.endswith("_lm"))


@dataclass(frozen=True)
class LabelledFlags(ReadingFlags):
    dataset: str = flag(None, "Labelled rows: file, folder, glob or hub name.", resume=_BY_CONTENT)
    dataset_config: str | None = flag(None, "Configuration of a hub data set.", resume=_BY_CONTENT)
    text_pair_column: str | None = flag(None, "Column of a pair's second text.", resume=_BY_CONTENT)
    label_column: str | None = flag(None, "Column of the labels or score; found if unambiguous.", resume=_BY_CONTENT)
    summary_column: str | None = flag(None, "Column(s) of the summaries; found if unambiguous.", resume=_BY_CONTENT)
    negative_column: str | None = flag(None, "Column(s) of hard negatives; found by name.", resume=_BY_CONTENT)
    choice_columns: str | None = flag(None, "Column(s) of a question's choices; found by name.", resume=_BY_CONTENT)
    label_names: str | None = flag(
        None, "Names for integer labels, in order: A,B,C, or a file with one a line.", resume=_BY_CONTENT
    )
    ignore_label: str | None = flag(
        None, "Skip the rows with these labels; none makes every label a class.", resume=_BY_CONTENT, keeps_none=True
    )
    ignore_columns: str | None = flag(None, "Columns to leave out, with commas between them.", resume=_BY_CONTENT)
    summary_list: Literal["auto", "sentences", "references"] = flag(
        "auto", "What a list of summaries holds; auto takes references from a plural name.", resume=_BY_CONTENT
    )
    validation_dataset: str | None = flag(None, "Rows to score on; else the data's own split.", resume=_BY_CONTENT)
    validation_fraction: float = flag(
        0.1, "Share held out when there are no such rows.", Range(lambda x: 0 < x < 1, "above 0 and below 1")
    )


@dataclass(frozen=True)
class SearchFlags:
    """These say how an abstractive summary is generated. The model keeps them."""

    beam_size: int = flag(4, "Beams of the search; 1 is greedy decoding.", at_least(1, up_to=1000))
    length_penalty: float = flag(1.0, "A beam's log-probability is divided by its length to this power.", _POWER)
    min_summary_length: int = flag(1, "Fewest tokens of a generated summary.", at_least(0))
    max_summary_length: int | None = flag(None, "Most tokens of a summary; else up to 128.", at_least(1))
    no_repeat_ngram_size: int = flag(3, "No run of this many tokens occurs twice; 0 allows any.", at_least(0))


@dataclass(frozen=True)
class SummaryFlags(SearchFlags):
    summary_sentences: int | None = flag(
        None, "Sentences to extract, and of the baseline; else the training summaries' median.", at_least(1)
    )
    decoder: Literal["new", "copy", "none"] = flag(
        "copy", "A fresh decoder, one that starts from MODEL's weights, or MODEL as a prefix language model."
    )
    decoder_lr: float | None = flag(
        None, "The decoder's peak learning rate; else --lr, and more for a new one.", at_least(0), _FREE
    )
    decoder_warmup: float | None = flag(None, "The decoder's warm-up; else --warmup.", at_least(0))
    label_smoothing: float = flag(0.1, "Probability that the targets spread over the vocabulary.", below_one())


@dataclass(frozen=True)
class PromptFlags:
    """Prompts"""

    query_prompt: str | None = flag(None, "Text before each query, or none; else the model's.", keeps_none=True)
    document_prompt: str | None = flag(None, "Text before each passage, or none; else the model's.", keeps_none=True)


@dataclass(frozen=True)
class EmbeddingFlags(PromptFlags):
    contrastive_temperature: float = flag(0.05, "The contrastive loss divides cosines by this.", above(0))
    matryoshka: str | None = flag(None, "Widths at which the vectors must work too, such as 64,128.")
    distillation: Literal["kl", "margin_mse"] = flag("kl", "The loss on rows that have a teacher's scores.")


@dataclass(frozen=True)
class AnswerFlags:
    max_answer_length: int = flag(30, "Most tokens of an answer.", at_least(1, up_to=512))
    no_answer_threshold: float | None = flag(
        None, "By how much 'no answer' must outscore the best span; else 0, if the data has such rows."
    )


@dataclass(frozen=True)
class FinetuneFlags(AnswerFlags, EmbeddingFlags, SummaryFlags, LabelledFlags, Flags):
    task: str | None = flag(None, "What the model learns to predict.", choices=finetuning_task_names())
    max_seq_length: int = flag(512, "Or the model's own, if less. Texts are cut, sentences windowed.", at_least(8))
    random_init: bool = flag(False, "Start from MODEL's architecture with untrained weights.")
    new_head: bool = flag(False, "Start a new output layer, even where MODEL has the same labels.", resume=_FREE)
    class_weights: Literal["balanced"] | None = flag(None, "Weigh each class's loss by the inverse of its frequency.")
    num_iterations: int | None = flag(None, "Follows from --epochs.", at_least(1), _FREE)
    epochs: float | None = flag(3.0, "Passes over the data; if not given, up to 20 over few rows.", above(0), _FREE)
    batch_size: int = flag(32, "Sequences per rank per micro-step.", at_least(1), Resume.SPLIT)
    lr: float = flag(_BERT_LR, "Peak learning rate; if not given, higher below width 768.", at_least(0), _FREE)
    lr_schedule: Literal["constant", "linear", "cosine", "wsd"] = flag("linear", "Learning-rate schedule.")
    warmup: float = flag(0.1, "Steps of linear warm-up, or a share of the run if below 1.", at_least(0))
    weight_decay: float = flag(0.01, "Decoupled decay; biases and norms are spared.", at_least(0))
    dropout: float = flag(0.1, "If not given, the model's own.", below_one())
    eval_every: int | None = flag(None, "Steps between validations; else an epoch.", at_least(1), _FREE)
    keep_checkpoints: int = flag(1, "How many of the newest checkpoints to keep; 0 keeps all.", at_least(0), _FREE)
    ds_config: str = flag(
        "zero1_offload", "A name from ds_configs/, or a file; on GPUs, else the fastest that fits.", resume=_FREE
    )

    @property
    def fits_ds_config(self) -> bool:
        """Steps are short, so with offload most of a GPU's time would go into moving gradients to the host."""
        return True


def default_lr(width: int) -> float:
    """Scale BERT's usual fine-tuning learning rate up for a narrower model."""
    return min(_HIGHEST_LR, float(f"{_BERT_LR * (_BERT_WIDTH / width) ** 1.5:.1e}"))


def section(title: str, names: str) -> type:
    """Put some of the flags under a heading of --help."""
    declared = {item.name: item for item in fields(FinetuneFlags)}
    chosen = (declared[name] for name in names.split())
    copies = [(x.name, x.type, field(default=x.default, metadata=x.metadata)) for x in chosen]
    return make_dataclass("Section", copies, frozen=True, namespace={"__doc__": title})


def overrides(title: str, names: Iterable[str]) -> type:
    """Offer flags again with no default, to a command that otherwise takes their values from the model."""
    declared = {item.name: item for item in fields(FinetuneFlags)}
    copies: list[Any] = []
    for name in names:
        kind: Any = declared[name].type
        metadata = {
            **declared[name].metadata,
            "help": declared[name].metadata["help"].split("; else")[0].rstrip(".") + ".",
        }
        copies.append((name, kind | None, field(default=None, metadata=metadata)))
    return make_dataclass("Overrides", copies, frozen=True, namespace={"__doc__": title})


def flags_of_other_tasks(task: str | None) -> set[str]:
    """List the flags that only some tasks take, and not this one."""
    others = {name for names in _TASK_FLAGS.values() for name in names} - set(_TASK_FLAGS.get(str(task), ()))
    others -= set() if task else {"documents"}  # pretraining takes it too
    return others | set(_FLAGS_WITHOUT_USE.get(str(task), ()))


def refuse_flags_of_other_tasks(task: str, given: Mapping[str, Any]) -> None:
    """A default passes, since a run's hparams.json lists every flag. So does the reading by line."""
    for name in sorted(flags_of_other_tasks(task) & given.keys()):
        if given[name] != getattr(FinetuneFlags, name) and (name, given[name]) != ("documents", "line"):
            remedy = "give --summary_column" if name == "label_column" else "drop it"
            raise UsageError(f"--task {task} takes no --{name}; {remedy}")


def offered(sections: Iterable[type]) -> type:
    """Combine sections into the flags of a command. The trainer's others, such as masking, mean nothing there."""
    return make_dataclass("Offered", [], bases=tuple(sections)[::-1], frozen=True)


SEARCH_FLAGS = tuple(item.name for item in fields(SearchFlags))
ANSWER_FLAGS = tuple(item.name for item in fields(AnswerFlags))
_LABEL_FLAGS = ("text_pair_column", "label_column", "label_names", "ignore_label")
_FLAGS_WITHOUT_USE = {
    "extractive_summary": _LABEL_FLAGS,
    "abstractive_summary": _LABEL_FLAGS,
    "question_answering": ("label_names", "ignore_label"),
    "reranking": ("label_names",),
}
_TASK_FLAGS: dict[str, tuple[str, ...]] = {
    "classification": ("class_weights",),
    "tagging": ("class_weights",),
    "question_answering": ANSWER_FLAGS,
    "multiple_choice": ("choice_columns",),
    "reranking": ("negative_column",),
    "extractive_summary": ("summary_column", "summary_list", "summary_sentences"),
    "abstractive_summary": (
        *("summary_column", "summary_list", "summary_sentences"),
        *("decoder", "decoder_lr", "decoder_warmup", "label_smoothing"),
        *SEARCH_FLAGS,
    ),
    "embedding": ("negative_column", "documents", *(item.name for item in fields(EmbeddingFlags))),
}
PREDICTION_OVERRIDES = overrides(
    "Summaries and answers (else as the model was fine-tuned)", ("summary_sentences", *SEARCH_FLAGS, *ANSWER_FLAGS)
)

SETTINGS = (
    section(
        "Data",
        "task dataset dataset_config columns text_column text_pair_column label_column ignore_columns label_names "
        "ignore_label encoding max_bad_records max_seq_length validation_dataset validation_fraction",
    ),
    section(
        "Training",
        "epochs lr lr_schedule warmup min_lr decay_fraction weight_decay dropout max_grad_norm adam_beta1 adam_beta2 "
        "adam_eps class_weights eval_every patience",
    ),
    section("Summaries", " ".join(_TASK_FLAGS["abstractive_summary"])),
    section("Sentence embeddings", " ".join(_TASK_FLAGS["embedding"])),
    section("Questions", " ".join([*ANSWER_FLAGS, "choice_columns"])),
    section(
        "Batch and engine",
        "batch_size gradient_accumulation_steps global_batch_size dtype ds_config gradient_checkpointing",
    ),
    section(
        "Job",
        "log_every checkpoint_every checkpoint_minutes keep_checkpoints trackers timeout_minutes cache_dir local_rank",
    ),
)
_RUN = section(
    "Run",
    "checkpoint_dir load_checkpoint_dir run_name auto_resume config seed random_init new_head accept_changed_data "
    "profile",
)
FINETUNE_FLAGS = offered([_RUN, *SETTINGS])

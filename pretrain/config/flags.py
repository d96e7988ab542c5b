"""Every training flag is declared here once, in the config of the component that uses it.

Help, parsing, hparams.json and the resume rules follow from here. A class's docstring is its heading in --help.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from pretrain.config.spec import FRACTION, Resume, T, above, at_least, below_one, flag, specs_of

DEFAULT_DATASET = "Salesforce/wikitext"
DEFAULT_DATASET_CONFIG = "wikitext-2-v1"

_FREE, _PER_JOB, _BY_CONTENT, _SPLIT = Resume.FREE, Resume.PER_JOB, Resume.BY_CONTENT, Resume.SPLIT


@dataclass(frozen=True)
class RunFlags:
    """Run"""

    checkpoint_dir: str | None = flag(None, "Start a run in a new directory under this one.", resume=_PER_JOB)
    load_checkpoint_dir: str | None = flag(
        None, "Resume this run, or go back to one of its checkpoints.", resume=_PER_JOB
    )
    run_name: str | None = flag(None, "Name of the run's directory, in place of a time stamp.", resume=_PER_JOB)
    auto_resume: bool = flag(False, "Continue the run called --run_name if it exists.", resume=_PER_JOB)
    fork_from: str | None = flag(None, "Start with this run's flags, weights and optimizer state.")
    fork_step: int | None = flag(None, "The checkpoint to fork from; else the newest healthy one.", at_least(0))
    config: str | None = flag(None, "YAML or JSON file of flags; the command line overrides it.", resume=_PER_JOB)
    seed: int = flag(42, "Decides the first weights, data order, masks and dropout.", at_least(0, up_to=2**63 - 1))
    recipe: Literal["classic", "fast"] = flag("classic", "A set of flags; fast reaches a given loss much sooner.")
    trackers: str | None = flag(None, "Also log to mlflow, wandb or comet; separate with commas.", resume=_FREE)
    profile: bool = flag(False, "Trace a few steps, and print where their time goes.", resume=_PER_JOB)
    timeout_minutes: float = flag(30.0, "Give up on a rank that is silent this long.", above(0, up_to=100_000), _FREE)
    local_rank: int = flag(-1, "Set by the launcher.", at_least(-1), _PER_JOB)

    @property
    def tracker_names(self) -> list[str]:
        return [name.strip() for name in (self.trackers or "").split(",") if name.strip()]


@dataclass(frozen=True)
class ScheduleFlags:
    """Length and learning rate"""

    num_iterations: int | None = flag(10000, "Optimizer steps in the whole run.", at_least(1), _FREE)
    epochs: float | None = flag(None, "Passes over the data, in place of --num_iterations.", above(0), _FREE)
    train_minutes: float | None = flag(None, "Run the schedule by the clock, for this long.", above(0), _FREE)
    lr: float = flag(1e-4, "Peak learning rate.", at_least(0), _FREE)
    lr_schedule: Literal["constant", "linear", "cosine", "wsd"] = flag("constant", "Learning-rate schedule.")
    warmup: float = flag(0.0, "Steps of linear warm-up, or a share of the run if below 1.", at_least(0))
    min_lr: float = flag(0.0, "The learning rate at which a decay ends.", at_least(0), _FREE)
    decay_fraction: float = flag(0.2, "Share of the run over which wsd decays.", above(0, up_to=1))


@dataclass(frozen=True)
class TrainerFlags:
    """Logging, checkpoints and early stopping"""

    log_every: int = flag(10, "Steps between rows of metrics.", at_least(1), _FREE)
    checkpoint_every: int = flag(1000, "Steps between checkpoints.", at_least(1), _FREE)
    checkpoint_minutes: float | None = flag(None, "Also save when this long has passed.", above(0), _FREE)
    keep_checkpoints: int = flag(5, "How many of the newest checkpoints to keep; 0 keeps all.", at_least(0), _FREE)
    eval_every: int | None = flag(
        None, "Steps between validations; 0 is never; else as --checkpoint_every.", at_least(0), _FREE
    )
    eval_suite: str | None = flag(None, "Score the weights on this suite at each validation.", resume=_FREE)
    patience: int | None = flag(
        None, "Early stopping: finish after this many validations without improvement.", at_least(1), _FREE
    )

    @property
    def validation_interval(self) -> int:
        return self.checkpoint_every if self.eval_every is None else self.eval_every


@dataclass(frozen=True)
class ReadingFlags:
    """Corpus"""

    dataset: str = flag(
        DEFAULT_DATASET, "File, folder, glob, hub name or `sample`; separate several with commas.", resume=_BY_CONTENT
    )
    dataset_config: str | None = flag(
        DEFAULT_DATASET_CONFIG, "Configuration of a hub data set; one for all, or one each.", resume=_BY_CONTENT
    )
    text_column: str | None = flag(None, "Column that holds the text; found if it is unambiguous.", resume=_BY_CONTENT)
    columns: str | None = flag(None, "Names for the columns of a table with no header: a,b,c.", resume=_BY_CONTENT)
    encoding: str | None = flag(None, "Encoding of text files; found if it is unambiguous.", resume=_BY_CONTENT)
    documents: Literal["auto", "line", "paragraph", "file"] = flag(
        "auto",
        "What one document of plain text is; auto is a paragraph if hard-wrapped, else a line.",
        resume=_BY_CONTENT,
    )
    max_bad_records: int = flag(0, "Skip and list up to this many broken records.", at_least(0), _BY_CONTENT)
    reader_version: int = flag(2, "Rules of reading; a resumed run keeps its own.", at_least(1, up_to=2))


@dataclass(frozen=True)
class DataFlags(ReadingFlags):
    """Tokens, sequences and validation text"""

    tokenizer: str | None = flag("roberta-base", "Hub name or directory.", resume=_BY_CONTENT)
    new_tokenizer: Literal["bpe", "wordpiece", "unigram"] | None = flag(None, "Train a tokenizer on the data instead.")
    vocab_size: int = flag(32768, "Size of a new tokenizer's vocabulary.", at_least(8))
    add_tokens: int | None = flag(None, "Add this many tokens, those that shorten the data most.", at_least(1))
    max_seq_length: int = flag(512, "Special tokens included; longer documents are split.", at_least(4))
    concatenate: bool = flag(False, "Pack consecutive documents into full-length sequences.")
    dataset_weights: str | None = flag(None, "Each source's share of the tokens, such as 0.8,0.2.")
    streaming: bool = flag(False, "Tokenise while training, for a corpus too large to prepare.")
    mask_prob: float = flag(0.15, "Share of ordinary tokens chosen for prediction.", above(0, up_to=1))
    random_replace_prob: float = flag(0.1, "Share of the chosen tokens that become a random token.", FRACTION)
    unmask_replace_prob: float = flag(0.1, "Share of the chosen tokens that stay as they are.", FRACTION)
    whole_word_masking: bool = flag(False, "Choose all the pieces of a word together.")
    validation_dataset: str | None = flag(None, "Text to validate on; else the data's own split.", resume=_BY_CONTENT)
    validation_fraction: float = flag(0.05, "Share held out when there is no validation text.", below_one())
    max_validation_documents: int = flag(2000, "At most this many are used or held out.", at_least(1))
    accept_changed_data: bool = flag(False, "Resume although the corpus has changed.", resume=_PER_JOB)
    cache_dir: str | None = flag(None, "Token cache; else $PRETRAIN_CACHE, else ~/.cache/pretrain.", resume=_FREE)


@dataclass(frozen=True)
class ModelFlags:
    """Model"""

    arch: str | None = flag("roberta", "Architecture: roberta, bert, modernbert, eurobert or gpt2.")
    model_size: Literal["tiny", "small", "base", "large"] | None = flag(None, "Sets the four sizes below.")
    num_layers: int = flag(6, "Transformer layers.", at_least(1))
    num_heads: int = flag(8, "Attention heads.", at_least(1))
    h_dim: int = flag(256, "Hidden size.", at_least(1))
    ff_dim: int = flag(512, "Feed-forward size.", at_least(1))
    dropout: float = flag(0.1, "Dropout of attention and hidden states.", below_one())
    init_from: str | None = flag(None, "Go on from this hub model, model folder or run.")
    frequency_bias: bool = flag(False, "Start the output bias at the corpus's log token frequencies.")
    rescale_export: bool = flag(False, "Export a pre-norm model with small weights, for fine-tuning.", resume=_FREE)
    sampled_vocabulary: int | None = flag(
        None, "Sampled softmax: score this many vocabulary entries a step.", at_least(16)
    )


@dataclass(frozen=True)
class AdaptationFlags:
    """Adapting a trained model"""

    bidirectional: bool = flag(False, "Make an encoder of the Llama-type decoder of --init_from.")
    next_token_fraction: float = flag(
        0.25, "With it, predict each mask one position earlier for this first share.", below_one()
    )
    shrink: bool = flag(False, "Cut a model of the given sizes from --init_from.")
    extend_positions: bool = flag(False, "Give --init_from the positions for a longer --max_seq_length.")
    teacher: str | None = flag(None, "Distil from this hub model, model folder or run.", resume=_BY_CONTENT)
    teacher_weight: float = flag(0.5, "The teacher's share of the loss; the text has the rest.", above(0, up_to=1))


@dataclass(frozen=True)
class WindowFlags:
    """Attention window schedule"""

    attention_window: int | None = flag(
        None, "Sliding window, in tokens a side, of 2 layers in 3 at first.", at_least(1)
    )
    widen_from: float = flag(0.3, "Share of the run at which that window starts to widen.", FRACTION)
    widen_until: float = flag(0.7, "Share of the run by which attention is the stock model's.", FRACTION)
    widen_within: int | None = flag(None, "Widen sooner if that share is more than this many steps.", at_least(1))


@dataclass(frozen=True)
class ObjectiveFlags:
    """Objectives beside masking, for a new ModernBERT"""

    causal_fraction: float = flag(0.0, "Predict the next token for this first share of the run.", below_one())
    duplicate_token_weight: float = flag(0.0, "Weight of a loss for telling which tokens occur twice.", at_least(0))


@dataclass(frozen=True)
class BatchFlags:
    """Batch"""

    batch_size: int = flag(8, "Sequences per rank per micro-step.", at_least(1), _SPLIT)
    tokens_per_batch: int | None = flag(None, "Tokens per rank per micro-step instead.", at_least(1), _SPLIT)
    gradient_accumulation_steps: int = flag(1, "Micro-steps per step.", at_least(1), _SPLIT)
    global_batch_size: int | None = flag(None, "Sequences per step; derives the accumulation.", at_least(1), _SPLIT)


@dataclass(frozen=True)
class EngineFlags:
    """Optimizer and engine"""

    optimizer: Literal["adam", "muon"] = flag("adam", "muon takes the layers' matrices, and Adam the rest.")
    weight_decay: float = flag(0.0, "Decoupled decay; biases and norms are spared.", at_least(0))
    max_grad_norm: float = flag(1.0, "Clip the gradient to this norm; 0 doesn't clip.", at_least(0))
    adam_beta1: float = flag(0.9, "Adam's decay of the mean.", below_one())
    adam_beta2: float = flag(0.999, "Adam's decay of the variance.", below_one())
    adam_eps: float = flag(1e-8, "Adam's epsilon.", above(0))
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = flag("auto", "Precision; auto suits the hardware.", resume=_FREE)
    ds_config: str = flag("zero1_offload", "A name from ds_configs/, or a DeepSpeed config file.", resume=_FREE)
    gradient_checkpointing: bool = flag(False, "Recompute activations, to save memory.", resume=_FREE)
    tensor_parallel: int = flag(1, "Tensor parallelism: split each layer over this many ranks.", at_least(1), _FREE)
    compile: bool | Literal["auto"] = flag(
        "auto", "Use torch.compile on a GPU; auto, if the run is long.", resume=_FREE
    )
    deterministic: bool = flag(True, "Repeat a run bit for bit on a GPU, at some cost in speed.", resume=_FREE)
    fixed_shapes: bool = flag(False, "Pad every batch of --tokens_per_batch to one shape.", resume=_FREE)


@dataclass(frozen=True)
class ModelOverrides:
    """These values replace those that follow from a stored model, or must equal them. None leaves one to the model."""

    arch: str | None = None
    num_layers: int | None = None
    num_heads: int | None = None
    h_dim: int | None = None
    ff_dim: int | None = None
    dropout: float | None = None
    max_seq_length: int | None = None
    lr: float | None = None
    decoder: str | None = None

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "ModelOverrides":
        return cls(**{item.name: values.get(item.name) for item in fields(cls)})


@dataclass(frozen=True)
class Flags(
    EngineFlags,
    BatchFlags,
    ObjectiveFlags,
    WindowFlags,
    AdaptationFlags,
    ModelFlags,
    DataFlags,
    TrainerFlags,
    ScheduleFlags,
    RunFlags,
):
    """A job holds all the flags, and hands each component its own part."""

    @property
    def fits_ds_config(self) -> bool:
        """Tell whether a new run on GPUs takes the fastest ZeRO config that fits, unless it is given one."""
        return self.recipe == "fast"

    def part(self, config: type[T]) -> T:
        return config(**{name: getattr(self, name) for name in specs_of(config)})  # type: ignore[arg-type]

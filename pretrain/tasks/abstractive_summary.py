"""Abstractive summarisation generates a summary, with a decoder or with the encoder as a prefix language model."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from loguru import logger
from torch import Tensor

from pretrain.checkpoint.trainer_state import TrainerState
from pretrain.config.batch import BatchPlan
from pretrain.config.finetune_flags import SEARCH_FLAGS, FinetuneFlags
from pretrain.config.flags import Flags, ModelOverrides
from pretrain.data.labelled.examples import Examples, TextEncoder
from pretrain.data.labelled.items import Item, LabelledData
from pretrain.data.tokenization import Vocabulary
from pretrain.distributed.context import DistContext
from pretrain.errors import UsageError
from pretrain.experiment import layout
from pretrain.experiment.card import CardText, model_card
from pretrain.model.heads import encoder_decoder, prefix_lm
from pretrain.model.heads.seq2seq import Seq2Seq
from pretrain.model.loading import hf_models
from pretrain.model.loading.model_init import ModelSpec
from pretrain.model.loading.pretrained import StoredModel
from pretrain.tasks.base import EvalResult
from pretrain.tasks.base.finetuning import VALIDATION_TOKENS, own_groups
from pretrain.tasks.base.prediction import TaskPredictor, tokens_at_once
from pretrain.tasks.summarization import Summarization, generation
from pretrain.tasks.summarization.examples import SummaryEncoder

# A new decoder has everything to learn, and the encoder much to lose.
_NEW_DECODER_FACTOR, _HIGHEST_DECODER_LR = 10, 1e-3
_EXAMPLE = """from transformers import AutoTokenizer, EncoderDecoderModel

tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")
model = EncoderDecoderModel.from_pretrained("path/to/this/folder")

text = $input
length = model.config.finetuning_inputs["max_seq_length"]
inputs = tokenizer(text, truncation=True, max_length=length, return_tensors="pt")
ids = model.generate(inputs.input_ids, attention_mask=inputs.attention_mask)
summary = tokenizer.decode(ids[0], skip_special_tokens=True).strip()
print(summary)"""
_CARD = CardText(
    "summariser",
    "summarization",
    _EXAMPLE,
    note="Losses are in nats per token of the summary, with label smoothing.",
    has_pipeline=False,
    loading="`generation_config.json` holds the settings of the search; none of this needs `pretrain`.",
)
_PREFIX_LM_CARD = replace(
    _CARD,
    example='import pretrain\n\npretrain.predict("path/to/this/folder", dataset="texts.jsonl", output="out.jsonl")',
    loading="It is a prefix language model. `$auto_class` loads the weights, but only `pretrain` generates with them.",
)


class GeneratingPredictor(TaskPredictor):
    flags = SEARCH_FLAGS

    def __init__(
        self, task: Any, stored: StoredModel, device: torch.device, max_length: int, given: Mapping[str, Any]
    ) -> None:
        generation.check_lengths(getattr(stored.config, "encoder", stored.config), stored.inputs | dict(given))
        super().__init__(task, stored, device, max_length, given)
        module, auto_class = _classes(stored.config)
        self._model, self._tokenizer = module(stored.load(auto_class).to(device)).eval(), stored.tokenizer

    @torch.no_grad()
    def lines(self, items: Sequence[Item]) -> Iterator[dict[str, Any]]:
        examples = self.encoder.encode([item for item in items if item.texts])
        search, summaries = generation.generation_config(self._inputs), np.empty(len(examples), object)
        for group in generation.search_groups(examples, tokens_at_once(self._device)):
            with hf_models.quiet_transformers():
                summaries[group] = generation.decoded(self._tokenizer, self._model(examples.batch(group), search))
        written = iter(summaries)
        yield from ({"summary": next(written) if item.texts else ""} for item in items)


class AbstractiveSummary(Summarization):
    """The run's config is the encoder's. That of an encoder-decoder follows from it."""

    kind = "abstractive"
    auto_class = "AutoModel"
    encoder, predictor = SummaryEncoder, GeneratingPredictor
    card = _CARD

    def __init__(self, flags: FinetuneFlags, spec: ModelSpec, data: LabelledData) -> None:
        _check_decoder_flags(flags)
        super().__init__(flags, spec, data)

    @classmethod
    def check_model(cls, stored: StoredModel, flags: FinetuneFlags, overrides: ModelOverrides) -> None:
        _check_decoder_flags(flags)
        super().check_model(stored, flags, overrides)
        _settings(stored, flags, overrides)

    @classmethod
    def new_spec(
        cls, stored: StoredModel, flags: FinetuneFlags, overrides: ModelOverrides, data: LabelledData
    ) -> ModelSpec:
        settings, spec = _settings(stored, flags, overrides), super().new_spec(stored, flags, overrides, data)
        if settings["decoder"] != flags.decoder:
            logger.info(f"transformers has no {stored.config.model_type} decoder to copy into, so the decoder is new")
        spec.config.num_labels = 2  # transformers' default, which no config.json lists
        getattr(spec.config, layout.INPUTS).update(settings)
        return replace(spec, flag_values=spec.flag_values | {x: settings[x] for x in ("decoder", "max_summary_length")})

    def training_examples(self, encoder: TextEncoder, items: Sequence[Item]) -> Examples:
        """Each of a text's references makes an example."""
        return encoder.encode([replace(item, labels=(summary,)) for item in items for summary in item.labels])

    def targets(self, items: Sequence[Item]) -> np.ndarray:
        return np.empty(0, np.int64)  # the encoder makes them as it tokenises

    def loss_of_guessing(self) -> float:
        return math.log(self.spec.config.vocab_size)

    def build_model(self) -> Any:
        module, auto_class = _classes(self.spec.config)
        return module(hf_models.empty_model(_stock_config(self.spec.config), auto_class), self._flags.label_smoothing)

    def init_weights(self) -> Iterable[tuple[str, Tensor]]:
        torch.manual_seed(self._seed)
        config, decoder = self.spec.config, self._inputs["decoder"]
        stored, auto_class = StoredModel(self._source, any_kind=True), _classes(config)[1]
        if decoder == "none" and not self._random_init:
            model, _ = stored.load_for_training(auto_class, config)
        else:
            model = hf_models.new_model(_stock_config(config), auto_class)
            if not self._random_init:
                encoder_decoder.warm_start(model, stored, config, copies=decoder == "copy")
        return [(name, weight.data) for name, weight in model.named_parameters()]

    def accept(self, flags: Flags, plan: BatchPlan) -> None:
        """The decoder's warm-up is fixed here, in the config, so that a resume with more epochs keeps it."""
        warmup = flags.warmup if self._flags.decoder_warmup is None else self._flags.decoder_warmup
        steps = int(warmup) if warmup >= 1 else round(warmup * (flags.num_iterations or 0))
        self._inputs.setdefault("decoder_warmup_steps", steps)

    def lr_groups(self) -> dict[str, tuple[float, int]]:
        flags, decoder, lr = self._flags, self._inputs["decoder"], self._flags.lr
        if flags.decoder_lr is not None:
            lr = flags.decoder_lr
        elif decoder == "new":
            lr = max(lr, min(_NEW_DECODER_FACTOR * lr, _HIGHEST_DECODER_LR))
        return {} if decoder == "none" else {"decoder": (lr, self._inputs["decoder_warmup_steps"])}

    def describe_data(self, plan: BatchPlan, steps: int | None) -> str:
        rates = (
            f"; the {name}'s rate is {lr:g} after {warmup:,} steps" for name, (lr, warmup) in self.lr_groups().items()
        )
        return super().describe_data(plan, steps) + "".join(rates)

    def validate(self, model: Any, ctx: DistContext, fraction: float) -> EvalResult:
        examples, search = self._validation, generation.generation_config(self._inputs)
        own = []
        for group in own_groups(generation.search_groups(examples, VALIDATION_TOKENS), ctx):
            batch = examples.batch(group)
            rows = model(batch, search=search, is_synced=ctx.size > 1)
            own.append((group, float(model(batch)), generation.decoded(self.spec.tokenizer, rows)))
        parts = [part for theirs in ctx.all_gather(own) for part in theirs]
        summaries = np.empty(len(examples), object)
        for group, _, texts in parts:
            summaries[group] = texts
        loss = math.fsum(loss for _, loss, _ in parts) / len(examples.targets)
        return self._result(loss, self._scores_of(summaries.tolist()))

    def scores(self, items: Sequence[Item], logits: np.ndarray) -> dict[str, Any]:
        raise NotImplementedError("`validate` scores generated summaries, not logits")

    @classmethod
    def export(
        cls, folder: Path, spec: ModelSpec, weights: Mapping[str, Tensor], run: Path, state: TrainerState
    ) -> None:
        auto_class = _classes(spec.config)[1]
        model, text = hf_models.empty_model(_stock_config(spec.config), auto_class), _PREFIX_LM_CARD
        if model.config.is_encoder_decoder:
            model.generation_config, text = generation.generation_config(getattr(spec.config, layout.INPUTS)), _CARD
        hf_models.write_model(folder, model, weights, spec.tokenizer)
        card = model_card(folder, run, state.step, text, auto_class)
        (folder / layout.CARD).write_text(card, "utf-8", "backslashreplace")


def _classes(config: Any) -> tuple[type[Seq2Seq], str]:
    """Return the module that runs a summariser, and transformers' class of its weights."""
    if getattr(config, layout.INPUTS)["decoder"] != "none":
        return encoder_decoder.EncoderDecoder, encoder_decoder.AUTO_CLASS
    return prefix_lm.PrefixLM, "AutoModelForCausalLM" if hf_models.is_causal(config) else "AutoModelForMaskedLM"


def _stock_config(config: Any) -> Any:
    inputs = getattr(config, layout.INPUTS)
    if inputs["decoder"] == "none":
        return config
    paired = encoder_decoder.encoder_decoder_config(config, copies=inputs["decoder"] == "copy")
    paired.decoder_start_token_id, paired.pad_token_id = inputs["start_token_id"], inputs["pad_token_id"]
    return paired


def _check_decoder_flags(flags: FinetuneFlags) -> None:
    warmup = flags.decoder_warmup
    if warmup and warmup > 1 and not warmup.is_integer():
        raise UsageError(f"--decoder_warmup {warmup} must be a whole number of steps, or a share of the run below 1")
    if flags.decoder != "none":
        return
    for name in ("decoder_lr", "decoder_warmup"):
        if getattr(flags, name) is not None:
            raise UsageError(f"--decoder none has no decoder for --{name}; drop one of the two")
    if flags.gradient_checkpointing:
        raise UsageError("--decoder none runs without --gradient_checkpointing; drop it, and lower --batch_size")


def _settings(stored: StoredModel, flags: FinetuneFlags, overrides: ModelOverrides) -> dict[str, Any]:
    """Work out what a new run's config records, and refuse what the stored model can't do."""
    config, decoder, vocabulary = stored.config, flags.decoder, Vocabulary.of(stored.tokenizer)
    is_a = f"{stored.what} is a {config.model_type} model"
    if decoder == "copy" and not encoder_decoder.has_decoder_class(config):
        if overrides.decoder:
            raise UsageError(f"{is_a}, of which transformers has no decoder for --decoder copy; give --decoder new")
        decoder = "new"
    if decoder == "none" and (config.model_type not in prefix_lm.MODEL_TYPES or getattr(config, "is_decoder", False)):
        raise UsageError(f"{is_a}, but --decoder none takes {', '.join(prefix_lm.MODEL_TYPES)}; give --decoder new")
    start, end, pad = vocabulary.start_id, vocabulary.separator_id, vocabulary.pad_id
    if start is None or end is None:
        raise UsageError(f"{stored.what} has no tokens to start and end a summary; give its tokenizer an eos_token")
    settings = {name: getattr(flags, name) for name in SEARCH_FLAGS} | {"decoder": decoder}
    settings["max_summary_length"] = flags.max_summary_length or generation.usual_summary_length(config, decoder)
    generation.check_lengths(config, settings)
    return settings | {"start_token_id": start, "end_token_id": end, "pad_token_id": end if pad is None else pad}


TASK = AbstractiveSummary

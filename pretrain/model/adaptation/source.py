"""A stored model is brought to a run's vocabulary, length and size, in that order."""

import copy
from collections.abc import Callable
from typing import Any

from loguru import logger

from pretrain.data.tokenization import Vocabulary, spellings
from pretrain.errors import UsageError
from pretrain.model.adaptation.calibration import Calibration
from pretrain.model.adaptation.distilbert import as_bert
from pretrain.model.adaptation.positions import position_tables, tiled, with_length
from pretrain.model.adaptation.pruning import pruned
from pretrain.model.adaptation.sizes import keeps_whole_layers
from pretrain.model.adaptation.vocabulary import transferred, with_vocabulary
from pretrain.model.loading import hf_models
from pretrain.model.loading.pretrained import StoredModel
from pretrain.model.loading.rescaling import rescaled

# It is called only if the corpus is needed.
Calibrator = Callable[[], Calibration]


def own_tokenizer(stored: StoredModel, given: Any) -> Any:
    """A folder of weights alone is taken to have been trained with the given tokenizer."""
    try:
        return stored.tokenizer
    except UsageError:
        return given


def first_model(stored: StoredModel, auto_class: str, config: Any, tokenizer: Any, calibrator: Calibrator) -> Any:
    """Make the model of `config` from the stored one. What differs between their configs says what to do."""
    old, own = own_tokenizer(stored, tokenizer), copy.deepcopy(stored.config)
    own.vocab_size = max(own.vocab_size, Vocabulary.of(old).size)
    model, has_new_head = stored.load_for_training(auto_class, own)
    if has_new_head:
        logger.warning(f"{stored.what} has no language-model head, so a new one is trained")
    if own.model_type != config.model_type:
        model = as_bert(model)
    model = converted(model, old, tokenizer, hf_models.longest_input(config), calibrator, stored.what)
    before, after = hf_models.size_flags(own), hf_models.size_flags(config)
    if before == after:
        return model
    changes = ", ".join(f"{name} {before[name]} to {after[name]}" for name in before if before[name] != after[name])
    logger.info(f"Cutting {stored.what} from {changes}")
    model = pruned(model, config, calibrator())
    if not keeps_whole_layers(before, after):
        # Published weights are too large for a usual rate to move. The norms keep their epsilon, a far smaller change
        # than the cut.
        model.load_state_dict(rescaled(config, model.state_dict())[1])
    return model


def converted(model: Any, old: Any, new: Any, length: int, calibrator: Calibrator, what: str) -> Any:
    """Return the model under the tokenizer `new` in place of `old`, with at least `length` positions."""
    own, has_same_tokens = model.config, old.get_vocab() == new.get_vocab()
    if has_same_tokens and length <= hf_models.longest_input(own):
        return model
    config, weights = with_vocabulary(with_length(own, length, what), old, new, what), model.state_dict()
    if length > hf_models.longest_input(own):
        logger.info(f"{what} is extended from {hf_models.longest_input(own):,} to {length:,} positions")
    weights |= {name: tiled(weights[name], own, config) for name in position_tables(own)}
    if has_same_tokens:
        return hf_models.filled_model(config, weights)
    spelt = spellings(old, new)
    for name in hf_models.weights_sized_by(own, "vocab_size"):
        weights[name] = transferred(weights[name], spelt, config.vocab_size)
    if getattr(config, "type_vocab_size", 0) > getattr(own, "type_vocab_size", 0):
        weights |= {name: weights[name].repeat(2, 1) for name in hf_models.weights_sized_by(own, "type_vocab_size")}
    kept, total = sum(len(pieces) == 1 for pieces in spelt.values()), len(new.get_vocab())
    logger.info(
        f"Under the new vocabulary of {total:,} tokens, {what} has {kept:,} kept and {len(spelt) - kept:,} spelt "
        "from old pieces" + (f"; {total - len(spelt):,} start from the mean" if total > len(spelt) else "")
    )
    model = hf_models.filled_model(config, weights)
    calibrator().fit_output_bias(model, [id_ for id_ in range(config.vocab_size) if len(spelt.get(id_, ())) != 1])
    return model

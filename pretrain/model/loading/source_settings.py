"""A pretrained model is exported with the dropout and pooling of the model that it came from, not with its run's."""

import copy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from loguru import logger

from pretrain.errors import PretrainError
from pretrain.model.loading.config_keys import SOURCE
from pretrain.model.loading.hf_models import dropout_keys
from pretrain.model.loading.pretrained import StoredModel
from pretrain.model.loading.vector_settings import VectorSettings, stated_settings, write_vector_settings


def record(config: Any, stored: StoredModel, extended_length: int) -> None:
    """Note them in a new run's config, before any flag changes it, so that an export doesn't need the source."""
    source: dict[str, Any] = {"dropout": {key: getattr(config, key) for key in dropout_keys(config)}}
    if settings := _vector_settings(stored):
        if settings.unsupported:
            logger.info(f"{stored.what} has {settings.unsupported}. Only its pooling and prompts go into the export")
        source["vectors"] = asdict(replace(settings, max_length=max(settings.max_length, extended_length)))
    setattr(config, SOURCE, source)


def _vector_settings(stored: StoredModel) -> VectorSettings | None:
    try:
        return stated_settings(stored)
    except PretrainError:
        # A cached language model trains with the hub out of reach. sentence-transformers saves models without a head.
        has_head = any(name.endswith(("ForMaskedLM", "LMHeadModel")) for name in stored.config.architectures or ())
        if has_head and not Path(stored.location).is_dir():
            return None
        raise


def with_own_dropout(config: Any, is_off_by_recipe: bool) -> Any:
    """Return a copy with the source's dropout. A new model whose recipe turned it off gets its architecture's."""
    config, usual = copy.deepcopy(config), type(config)
    own = {key: getattr(usual, key) for key in dropout_keys(config)} if is_off_by_recipe else {}
    config.update(getattr(config, SOURCE, {}).get("dropout", own))
    return config


def write_vectors(folder: Path, config: Any) -> None:
    if values := getattr(config, SOURCE, {}).get("vectors"):
        write_vector_settings(folder, VectorSettings(**values), config.hidden_size)

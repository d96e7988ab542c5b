"""A model with random weights is the baseline that shows what pretraining added."""

from typing import Any

import torch

from pretrain.model.loading.hf_models import new_model
from pretrain.model.loading.pretrained import StoredModel


class UntrainedModel(StoredModel):
    """It has a stored model's architecture and tokenizer, and loads with the weights that the seed draws."""

    def __init__(self, name: str, seed: int) -> None:
        super().__init__(name)
        self._seed = seed

    def load(self, auto_class: str) -> Any:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._seed)
            return new_model(self.config, auto_class)

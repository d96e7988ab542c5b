"""A tokenizer is saved so that transformers 4.57 loads it too, and gives the same inputs."""

from pathlib import Path
from typing import Any

from pretrain import files

# Both versions know the classes by these names.
_OLDER_NAMES = {"TokenizersBackend": "PreTrainedTokenizerFast", "BertTokenizerLegacy": "BertTokenizer"}


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    settings = files.read_json(folder / "tokenizer_config.json")
    settings["tokenizer_class"] = _OLDER_NAMES.get(settings["tokenizer_class"], settings["tokenizer_class"])
    settings["model_input_names"] = list(tokenizer.model_input_names)  # the versions' defaults differ
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    # Version 4 overwrites the pre-tokenizer's setting with this one.
    if tokenizer.is_fast and hasattr(splitter := tokenizer.backend_tokenizer.pre_tokenizer, "add_prefix_space"):
        settings["add_prefix_space"] = splitter.add_prefix_space
    files.write_json(folder / "tokenizer_config.json", settings)

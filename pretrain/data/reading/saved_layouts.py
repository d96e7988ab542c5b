"""Some folders declare their splits: those of `save_to_disk`, and copies of hub repositories."""

import glob
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from loguru import logger

from pretrain.data.reading.folders import UNMARKED, Splits, folder_splits, in_order, split_named
from pretrain.errors import UsageError
from pretrain.files import read_json

DEFAULT_CONFIG = "wikitext-2-v1"


def local_splits(folder: Path, config: str | None, version: int) -> Splits:
    configs = _card_configs(folder)
    if configs and config is None:
        defaults = (name for name in configs if len(configs) == 1 or name == "default" or configs[name].get("default"))
        if (config := next(defaults, None)) is None:
            raise UsageError(f"{folder} has several configs; choose one with --dataset_config: {', '.join(configs)}")
    if config in configs:
        return _card_splits(folder, configs[config], version)
    if config and (folder / config).is_dir():
        return local_splits(folder / config, None, version)
    if config:
        others = list(configs) or sorted(path.name for path in folder.glob("[!.]*") if path.is_dir())
        # A plain folder may stand in for the default data set, but another config of it may not.
        if config != DEFAULT_CONFIG or any(name.startswith("wikitext-") for name in others):
            remedy = f"choose one of {', '.join(others)}" if others else "leave the flag out"
            raise UsageError(f"--dataset_config {config} is not in {folder}; {remedy}")
        return local_splits(folder, None, version)
    is_saved = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    if is_saved or (folder / "dataset_dict.json").is_file():
        return _saved_splits(folder)
    return folder_splits(folder, version)


def standard_splits(named: Mapping[str, Any], place: object) -> dict[str, Any]:
    """Rename splits to train, validation and test. One of another name is the data if there is no train split."""
    splits, others = {}, []
    for name, split in named.items():
        standard = split_named(name)
        if standard and not any(map(str.isdigit, name)) and standard not in splits:
            splits[standard] = split
        else:
            others.append(name)
    if others and "train" in splits:
        logger.info("{}: skipped the splits {}", place, ", ".join(others))
    elif len(others) > 1:
        remedy = "save the one to read, and name its folder"
        raise UsageError(f"{place} has no train split, only {', '.join(named)}; {remedy}")
    elif others:
        splits[UNMARKED] = named[others[0]]
    return splits


def _saved_splits(folder: Path) -> Splits:
    """List the Arrow files of each split. `load_from_disk` would fail on an empty split, and may import torch."""
    try:
        index = folder / "dataset_dict.json"
        splits = {name: folder / name for name in read_json(index)["splits"]} if index.is_file() else {UNMARKED: folder}
        states = {name: read_json(path / "state.json")["_data_files"] for name, path in splits.items()}
        named = {name: [splits[name] / entry["filename"] for entry in states[name]] for name in splits}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{folder} is an incomplete save_to_disk folder ({error!r}); save it again") from None
    return standard_splits(named, folder)


def _card_configs(folder: Path) -> dict[Any, Any]:
    """Return the `configs` of a dataset card by name, or none for any other README."""
    try:
        match = re.match(r"(?s)\s*---\n(.*?)\n---", (folder / "README.md").read_text("utf-8-sig", "replace"))
        return {str(config["config_name"]): config for config in (yaml.safe_load(match[1])["configs"] if match else [])}
    except (OSError, yaml.YAMLError, LookupError, TypeError):
        return {}


def _card_splits(folder: Path, config: dict[str, Any], version: int) -> Splits:
    from datasets.data_files import sanitize_patterns

    root, named = folder / str(config.get("data_dir") or ""), {}
    if not config.get("data_files"):
        return folder_splits(root, version)
    try:
        for name, patterns in sanitize_patterns(config["data_files"]).items():
            paths = {root / path for pattern in patterns for path in glob.glob(pattern, root_dir=root, recursive=True)}
            named[name] = in_order(path for path in paths if not path.is_dir())
    except (ValueError, TypeError):
        raise UsageError(f"{folder / 'README.md'}: each entry of data_files needs its own split and a path") from None
    splits = standard_splits(named, folder)
    if not any(splits.values()) or splits.get("train") == []:
        remedy = "download them, or name the files to read"
        raise UsageError(f"{folder} lacks the files that its README.md lists for {config['config_name']}; {remedy}")
    return {name: paths for name, paths in splits.items() if paths}

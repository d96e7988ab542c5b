"""Folders that say what their splits are: those of `save_to_disk`, and copies of hub repositories."""

import glob
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from loguru import logger

from pretrain import files
from pretrain.data.reading.folders import UNMARKED, Splits, folder_splits, in_order, split_named
from pretrain.errors import UsageError

DEFAULT_CONFIG = "wikitext-2-v1"
_FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---", re.DOTALL)

T = TypeVar("T")


def local_splits(folder: Path, config: str | None) -> Splits:
    configs = _card_configs(folder)
    if configs and (config in configs or config is None):
        return _card_splits(folder, configs[config or _default_of(configs, folder)])
    if config and (folder / config).is_dir():
        return local_splits(folder / config, None)
    if config:
        others = list(configs) or sorted(path.name for path in folder.glob("[!.]*") if path.is_dir())
        # A plain folder may stand in for the default data set, but another config of it may not.
        if config != DEFAULT_CONFIG or any(name.startswith("wikitext-") for name in others):
            remedy = f"choose one of {', '.join(others)}" if others else "leave the flag out"
            raise UsageError(f"--dataset_config {config} is not in {folder}; {remedy}")
        return local_splits(folder, None)
    return _saved_splits(folder) or folder_splits(folder)


def standard_splits(named: Mapping[str, T], place: object) -> dict[str, T]:
    """Splits under our names. One of another name is the data only if there is no train split, and no second."""
    splits: dict[str, T] = {}
    others = []
    for name, split in named.items():
        standard = split_named(name)
        if standard and not any(map(str.isdigit, name)) and standard not in splits:
            splits[standard] = split
        else:
            others.append(name)
    if others and "train" not in splits:
        if len(others) > 1:
            raise UsageError(
                f"{place} has no train split, only {', '.join(named)}; save the one to read, and name its folder"
            )
        splits[UNMARKED] = named[others[0]]
    elif others:
        logger.info("{}: skipped the splits {}", place, ", ".join(others))
    return splits


def _saved_splits(folder: Path) -> Splits | None:
    try:
        if (folder / "dataset_dict.json").is_file():
            names = files.read_json(folder / "dataset_dict.json")["splits"]
            return standard_splits({name: _saved_files(folder / name) for name in names}, folder)
        if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
            return {UNMARKED: _saved_files(folder)}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{folder} is an incomplete save_to_disk folder ({error!r}); save it again") from None
    return None


def _saved_files(folder: Path) -> list[Path]:
    """The files that the state lists: `map` leaves its cache files in the same folder."""
    return [folder / entry["filename"] for entry in files.read_json(folder / "state.json")["_data_files"]]


def _card_configs(folder: Path) -> dict[str, Any]:
    """The `configs` of a dataset card, by name. Any other README is none of our business."""
    try:
        match = _FRONT_MATTER.match((folder / "README.md").read_text("utf-8-sig", "replace"))
        configs = yaml.safe_load(match[1])["configs"] if match else []
        return {str(config["config_name"]): config for config in configs}
    except (OSError, yaml.YAMLError, LookupError, TypeError):
        return {}


def _default_of(configs: dict[str, Any], folder: Path) -> str:
    for name, config in configs.items():
        if len(configs) == 1 or name == "default" or config.get("default"):
            return name
    raise UsageError(f"{folder} has several configs; choose one with --dataset_config: {', '.join(configs)}")


def _card_splits(folder: Path, config: dict[str, Any]) -> Splits:
    root = folder / str(config.get("data_dir") or "")
    entries = config.get("data_files")
    if not entries:
        return folder_splits(root)
    try:
        if isinstance(entries, list) and isinstance(entries[0], dict):
            entries = {str(entry["split"]): entry["path"] for entry in entries}
        patterns = entries if isinstance(entries, dict) else {"train": entries}
        named = {name: _matches(root, pattern) for name, pattern in patterns.items()}
    except (LookupError, TypeError):
        raise UsageError(f"{folder / 'README.md'}: each entry of data_files needs a split and a path") from None
    splits = standard_splits(named, folder)
    if not any(splits.values()) or splits.get("train") == []:
        raise UsageError(
            f"{folder} lacks the files that its README.md lists for {config['config_name']}; download them, "
            "or name the files to read"
        )
    return {name: paths for name, paths in splits.items() if paths}


def _matches(root: Path, patterns: str | list[str]) -> list[Path]:
    patterns = [patterns] if isinstance(patterns, str) else patterns
    paths = {root / match for pattern in patterns for match in glob.glob(pattern, root_dir=root, recursive=True)}
    return in_order(path for path in paths if not path.is_dir())

"""This command cleans a corpus into a new folder."""

from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from loguru import logger

from pretrain.commands import Command, parsed, printing_json
from pretrain.comparison.suite import is_suite, read_suite
from pretrain.config.flags import ReadingFlags
from pretrain.config.paths import absolute, cache_folder, require_writable, split_sources
from pretrain.config.spec import flag, specs_of
from pretrain.data.cleaning.flags import CleaningFlags
from pretrain.data.reading import ReadOptions, Source, open_test_splits
from pretrain.data.sources import open_corpora
from pretrain.data.workers.flags import WorkerFlags, require_extra
from pretrain.errors import UsageError


@dataclass(frozen=True)
class CleanFlags(WorkerFlags, CleaningFlags, ReadingFlags):
    """Output"""

    output: str | None = flag(None, "Folder to write; the same command goes on with an unfinished one.")
    cache_dir: str | None = flag(None, "For downloads; else $PRETRAIN_CACHE, else ~/.cache/pretrain.")


def clean(**values: Any) -> dict[str, Any]:
    flags = parsed(CleanFlags, values)
    if "dataset" not in values:
        raise UsageError("--dataset is missing; name the corpus to clean")
    flags.require_executor("`pretrain clean`")
    require_extra("clean", "`pretrain clean`", "rensa", "py3langid")
    output = _checked_output(flags)

    from pretrain.data.cleaning import filters, job

    if flags.language:
        filters.check_languages(flags.languages)
    corpora = open_corpora(flags)
    tests = [source for name in _names(flags.decontaminate) for source in _test_data(name)]
    own = CleaningFlags(**{name: getattr(flags, name) for name in specs_of(CleaningFlags)})
    result = job.clean(corpora, tests, output, own, flags, cache_folder(flags.cache_dir))
    if result["kept"]:
        logger.info(f"Kept {result['kept']:,} of {result['documents']:,} documents; train with --dataset {output}")
    else:
        logger.warning(f"Every document was removed; {output / 'removed'} says why")
    return result | {"output": str(output)}


def _names(value: str | None) -> list[str]:
    return split_sources(value) if value else []


def _checked_output(flags: CleanFlags) -> Path:
    if flags.output is None:
        raise UsageError("--output DIR is missing; name the folder to write")
    output = Path(absolute(flags.output)).resolve()
    require_writable(output, "--output")
    for name in split_sources(flags.dataset):
        # A glob takes the folders that it matches whole.
        is_matched = any(fnmatch(str(folder), name) for folder in (output, *output.parents))
        if Path(name).is_absolute() and (is_matched or output.is_relative_to(Path(name).resolve())):
            raise UsageError(f"--output {output} would become part of the input {name}; write it elsewhere")
    return output


def _test_data(name: str) -> list[Source]:
    """A suite's task is tested on its validation data and test sets, or else on a part of its data."""
    if not is_suite(name):
        return open_test_splits(name, None, ReadOptions(), "--decontaminate")
    sources = []
    for task in read_suite(name, None, {}).tasks:
        flags = task.flags
        columns = tuple(x.strip() for x in flags["columns"].split(",")) if flags.get("columns") else ()
        options = ReadOptions(None, flags.get("encoding"), "line", flags.get("max_bad_records", 0), columns)
        tested = [{"dataset": flags["validation_dataset"]} if flags.get("validation_dataset") else flags]
        for data in (*tested, *task.test_sets.values()):
            for part in _names(data.get("dataset", flags.get("dataset"))):
                sources += open_test_splits(part, data.get("dataset_config"), options, "--decontaminate")
    return sources


CLEAN = Command("Remove copies and junk from a corpus, into a new folder.", CleanFlags, printing_json(clean))

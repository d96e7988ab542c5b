"""A folder that `pretrain clean` wrote is read only once it is finished, and without what was removed."""

from pathlib import Path
from typing import Any

from pretrain.errors import UsageError
from pretrain.files import read_json

RECORD, REMOVED = "cleaning.json", "removed"


def record_in(folder: Path) -> dict[str, Any] | None:
    """Return the settings of the folder's cleaning, and its result if it has one."""
    try:
        record = read_json(folder / RECORD)
    except (OSError, ValueError):
        return None
    return record if isinstance(record, dict) and record.keys() == {"settings", "input", "result"} else None


def without_removed(paths: list[Path], root: Path) -> list[Path]:
    """Leave out the record and, unless `root` is that very folder, the removed documents."""
    left_out = set()
    for folder in {parent for path in {path.parent for path in paths} for parent in (path, path.parent)}:
        if record := record_in(folder):
            if record["result"] is None:
                raise UsageError(
                    f"{folder} is an unfinished output of `pretrain clean`; let that finish, or give its command again"
                )
            left_out |= {folder / RECORD, folder / REMOVED}
    return [path for path in paths if left_out.isdisjoint({path, path.parent} - {root})]

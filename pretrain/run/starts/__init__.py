"""A job starts a new run, resumes one or forks one. That is decided here, once, before anything slow is imported."""

from collections.abc import Mapping
from typing import Any

from pretrain.config import checks
from pretrain.config.flags import Flags, RunFlags
from pretrain.config.levels import read_request
from pretrain.config.paths import cache_folder, require_writable
from pretrain.experiment.trackers import check_trackers
from pretrain.run.starts.base import Start
from pretrain.run.starts.fork import Fork
from pretrain.run.starts.new import New
from pretrain.run.starts.resume import Resume
from pretrain.run.stores.location import Location, locate


def read_start(values: Mapping[str, Any], flags_class: type[Flags] = Flags) -> tuple[Start, Location]:
    """Check the flags of a command line, and say what they start, and where."""
    request = read_request(values, flags_class)
    asked = request.flags()
    checks.check_directories(asked.part(RunFlags))
    checks.check_alternatives(request.typed)
    location = locate(asked)
    start: Start
    if asked.load_checkpoint_dir or (asked.auto_resume and location.exists):
        start = Resume.of(request, location.run, location.step)
    else:
        require_writable(location.run.path.parent, "--checkpoint_dir")
        location.run.refuse_if_taken()
        start = Fork.of(request) if asked.fork_from else New.of(request)
    check_trackers(start.flags.tracker_names)
    cache_folder(start.flags.cache_dir)
    return start, location

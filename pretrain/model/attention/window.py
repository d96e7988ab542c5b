"""The sliding attention window starts narrow, and widens geometrically to the stock model's."""

from typing import Any

from pretrain.config.flags import WindowFlags
from pretrain.model.architectures import architecture_of


def window_at(flags: WindowFlags, step: int, fraction: float, stock_window: int) -> int | None:
    """Return the window with `fraction` of the run done, or None once attention is the stock model's."""
    if flags.widen_within:
        fraction = max(fraction, flags.widen_until * (step / flags.widen_within))
    if flags.attention_window is None or fraction >= flags.widen_until:
        return None
    start, end = flags.widen_from, flags.widen_until
    widened = (fraction - start) / (end - start) if fraction > start else 0
    window = round(flags.attention_window * (stock_window / flags.attention_window) ** widened)
    return window if window < stock_window else None


def current_window(config: Any, flags: WindowFlags, step: int, fraction: float, for_export: bool) -> int | None:
    """The model that is validated is the one that is exported, so both have a window only if the stock class can."""
    architecture = architecture_of(config)
    if architecture is None:
        return None
    window = window_at(flags, step, fraction, architecture.stock_window(config))
    return None if for_export and window and not architecture.with_window(config, window) else window


def exported_config(config: Any, flags: WindowFlags, step: int, fraction: float) -> Any:
    window, architecture = current_window(config, flags, step, fraction, for_export=True), architecture_of(config)
    return architecture.with_window(config, window) if window and architecture else config

"""These errors end a command early, each with its exit code."""

from typing import Self

from pretrain.redaction import redacted


class PretrainError(Exception):
    """The message explains this error in full, so it is shown without a traceback. It holds no URL's secrets."""

    exit_code = 1
    # True if every rank raises it, so that only each machine's first rank prints it.
    is_shared = True

    def __init__(self, message: str = "") -> None:
        super().__init__(redacted(message))

    def on_this_rank(self) -> Self:
        """Mark the error as one that the other ranks don't raise."""
        self.is_shared = False
        return self


class UsageError(PretrainError):
    """A flag or an input is wrong. The message names the cause and the remedy."""

    exit_code = 2


class RunFailed(PretrainError):
    """Training could not go on. The run's earlier checkpoints are whole."""


class RunDiverged(RunFailed):
    """The loss or the weights are no longer finite, which a lower learning rate may prevent."""


class RunStopped(PretrainError):
    """Training stopped on request, after saving a checkpoint."""

    def __init__(self, message: str, exit_code: int = 143) -> None:
        super().__init__(message)
        self.exit_code = exit_code

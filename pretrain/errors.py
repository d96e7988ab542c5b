"""The ways in which a command ends early, and their exit codes."""


class PretrainError(Exception):
    """An ending that its message explains in full, so it is shown without a traceback."""

    exit_code = 1
    # Whether every rank raises it, so that one on each machine is enough to show it.
    is_shared = True


class UsageError(PretrainError):
    """Bad flags or input. The message names the cause and the remedy."""

    exit_code = 2


class RunFailed(PretrainError):
    """Training could not go on. The run's earlier checkpoints are whole."""


class RunStopped(PretrainError):
    """Training stopped on request, after saving a checkpoint."""

    def __init__(self, message: str, exit_code: int = 143) -> None:
        super().__init__(message)
        self.exit_code = exit_code

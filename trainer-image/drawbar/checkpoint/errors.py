"""Why a save or a load failed. The class tells the caller what to do next."""

from collections.abc import Iterator
from contextlib import contextmanager

# NumPy raises SyntaxError for some names of dtypes.
_SURPRISES = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, SyntaxError)


class CheckpointError(Exception):
    """A save or a load failed. Every rank raises the same class."""


class Damaged(CheckpointError):
    """The files are not what was written. Only this error condemns a checkpoint."""


class StateMismatch(CheckpointError):
    """The checkpoint is sound, but does not fit the state that it was to be loaded into."""


class UnsupportedState(CheckpointError):
    """The state holds something that a checkpoint cannot."""


class NewerFormat(CheckpointError):
    """A later release of Drawbar wrote the checkpoint."""


class GdsUnproven(CheckpointError):
    """GPUDirect Storage is required and could not be shown to work."""


class RankLost(CheckpointError):
    """Another rank died or stopped answering."""


class StorageError(CheckpointError):
    """The file system refused: it is full, unreachable or not permitted. A retry may work."""

    def __init__(self, message: str, errno: int | None = None) -> None:
        super().__init__(message)
        self.errno = errno


def as_checkpoint_error(error: BaseException) -> CheckpointError:
    if isinstance(error, CheckpointError):
        return error
    converted = (
        StorageError(str(error), error.errno)
        if isinstance(error, OSError)
        else CheckpointError(f"{type(error).__name__}: {error}")
    )
    converted.__cause__ = error
    return converted


@contextmanager
def storage_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise as_checkpoint_error(error) from error


@contextmanager
def malformed(what: object) -> Iterator[None]:
    """For code that takes apart JSON from a checkpoint, where any surprise means damage."""
    try:
        yield
    except _SURPRISES as error:
        raise Damaged(f"{what} is malformed: {error!r:.200}") from error

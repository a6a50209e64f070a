"""Exceptions for errors that a user can cause, such as an invalid file, option or stream.

Commands print these errors without a traceback, so each message is one line that names the cause.
"""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class DasedgeError(Exception):
    """The base class of every error that commands print without a traceback."""


class BundleError(DasedgeError):
    """A model bundle is missing, corrupt, not a dasedge bundle, or in a newer format."""


class StreamError(DasedgeError):
    """Samples, or their declared rate or shape, are invalid or incompatible with the model."""


class RecordingError(DasedgeError):
    """A recorded file cannot be read or analysed."""


class MissingRateError(RecordingError):
    """A file does not contain its sample rate, and the user did not specify one."""


class WriteError(DasedgeError):
    """A file cannot be written."""


class FeedError(DasedgeError):
    """A feed cannot be opened or written to."""


class SiteError(DasedgeError):
    """A site file, or a resource that it refers to, cannot be used."""


class StateError(DasedgeError):
    """A state directory or its journal cannot be used."""


class CorruptStateError(StateError):
    """The journal's content is corrupt, so retrying the operation will not succeed."""


class CommandTimeoutError(StateError):
    """The daemon reported no result for a command before its deadline."""


class CommissioningError(DasedgeError):
    """The samples cannot be accepted as a baseline."""


class DataError(DasedgeError):
    """Labelled data or a recipe cannot be used."""


@contextmanager
def require_extra(extra: str, purpose: str) -> Iterator[None]:
    """Convert a failed import within the context to an error that gives the install command.

    Args:
        extra: The name of the package extra that provides the imported modules.
        purpose: The feature that needs the extra, such as "--plot". It begins the message.

    Raises:
        DasedgeError: A module is not installed.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise DasedgeError(
            f"{purpose} needs the '{extra}' extra ({error.name} is missing): "
            f"run {shlex.quote(sys.executable)} -m pip install 'dasedge[{extra}]'"
        ) from error

"""Open a recording in any supported format: detect the format, run its reader and validate."""

from pathlib import Path

from edge.core.errors import RecordingError
from edge.recordings import format_detection, registry
from edge.recordings.recording import FileOptions, Recording, prefix_errors
from edge.recordings.validation import validate_recording

DEFAULT_FILE_OPTIONS = FileOptions()


def open_recording(path: Path, options: FileOptions = DEFAULT_FILE_OPTIONS) -> Recording:
    """Open and validate the file at `path`, with `options` supplying any metadata that it lacks.

    Raises:
        MissingRateError: Neither the file nor `options` gives the sample rate.
        RecordingError: The file is unreadable, damaged or unsupported, or contradicts `options`.
        DasedgeError: The file's format needs an extra that is not installed.
    """
    with prefix_errors(path):
        if path.is_dir():
            # If discovery returned a directory that it could not list, this raises the cause.
            next(path.iterdir(), None)
            raise RecordingError("is a directory; give the paths of the files in it")

        header = format_detection.read_header(path)
        if not header:
            raise RecordingError("the file is empty")

        file_format = format_detection.detect_format(path, header)
        has_signature = format_detection.detect_format_by_signature(header) is not None
        has_packet_layout = file_format == registry.BINARY and options.layout is not None
        # An .npz file has only the generic zip signature, which would match a conversion hint.
        if not (has_signature or file_format == registry.NPZ or has_packet_layout):
            if conversion_hint := format_detection.find_conversion_hint(header):
                raise RecordingError(conversion_hint)
            if file_format.requires_signature:
                raise RecordingError(
                    f"damaged or not a {path.suffix} file: it does not start with that format's "
                    "signature"
                )

        return validate_recording(path, file_format.read(path, options), options)

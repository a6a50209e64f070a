"""Detect a file's format from its signature (its first bytes), or otherwise from its suffix.

The signature takes precedence because recorders often use arbitrary suffixes. This module also
recognises common unsupported formats, so that an error message can say how to convert them.
"""

import re
from pathlib import Path

from edge.recordings.registry import BINARY, FORMATS, FORMATS_BY_SUFFIX, TEXT, FileFormat

HEADER_BYTES = 4096
# The signature of each unsupported format, and the error message for it. The first match applies.
_CONVERSION_HINTS = {
    rb"PK\x03\x04.*(\[Content_Types\]|xl/|opendocument)|\xd0\xcf\x11\xe0": (
        "is a spreadsheet; save it as CSV"
    ),
    rb"PK\x03\x04.{26}manifest\.json": "is a model bundle; give it as --model",
    rb"\xff\xd8\xff|\x89PNG|%PDF": "is an image or a document, not a recording",
    rb"PK\x03\x04|\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar": (
        "is a compressed archive; unpack it"
    ),
    rb"PAR1|ARROW1": "is a Parquet or Arrow table; save it as CSV or .npy",
    rb"CDF[\x01\x02\x05]": "is classic netCDF; save it as netCDF-4, with nccopy -k nc4",
    rb"MS\x03": "is miniSEED 3; convert it to miniSEED 2",
    rb"TDSh": "is a TDMS index; give the path of the corresponding .tdms file",
    rb"\xff\xfe.\0.\0|\xfe\xff\0.\0.": "is UTF-16 text; save it as UTF-8",
    rb"OggS|ID3": "is compressed audio; convert it to WAV or FLAC",
    # DASCore would unpickle any file that contains "dascore.core" near its start.
    rb"\x80[\x02-\x05][\x95c\]}]|.{0,256}dascore\.core": (
        "is a pickle, which can run code, so it is not opened; save it as .npy or DASDAE"
    ),
}


def read_header(path: Path) -> bytes:
    """Return the first `HEADER_BYTES` bytes of the file at `path`."""
    with path.open("rb") as file:
        return file.read(HEADER_BYTES)


def detect_format_by_signature(header: bytes) -> FileFormat | None:
    """Return the format whose signature `header` starts with, or None."""
    for file_format in FORMATS:
        if file_format.signature and re.match(file_format.signature, header, re.DOTALL):
            return file_format
    return None


def is_text(header: bytes) -> bool:
    """Return whether `header` contains no control characters other than whitespace."""
    return not re.search(rb"[\0-\x08\x0e-\x1f]", header)


def detect_format(path: Path, header: bytes) -> FileFormat:
    """Return a file's format, from its `header` or else from the suffix of `path`.

    If neither identifies a format, the result is `TEXT` or `BINARY`, according to `is_text`.
    """
    file_format = detect_format_by_signature(header) or FORMATS_BY_SUFFIX.get(path.suffix.lower())
    return file_format or (TEXT if is_text(header) else BINARY)


def find_conversion_hint(header: bytes) -> str | None:
    """Return the error message for the unsupported format that `header` identifies, or None."""
    for signature, hint in _CONVERSION_HINTS.items():
        if re.match(signature, header, re.DOTALL):
            return hint
    return None

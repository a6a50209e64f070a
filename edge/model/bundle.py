"""Read and write bundle files.

A bundle is a zip archive of a JSON manifest, a TFLite network and NumPy arrays. It contains no code
and no pickles, so loading one cannot execute anything.
"""

import hashlib
import io
import zipfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from edge.core.errors import BundleError
from edge.core.files import open_atomic
from edge.model.manifest import BUNDLE_FORMAT, FORMAT_VERSION, TIMING_FORMAT, Manifest

MAX_UNPACKED_BYTES = 128 << 20
MANIFEST_MEMBER = "manifest.json"
NETWORK_MEMBER = "network.tflite"
# The array that holds the bytes of the float32 TFLite graph. Older bundles lack it.
FLOAT_GRAPH_KEY = "float32_graph"

# The exceptions that the zip, JSON and `.npy` decoders raise for corrupt input.
_DECODE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    msgspec.DecodeError,
    EOFError,
    MemoryError,
    RuntimeError,
    ValueError,
)


@dataclass(frozen=True)
class Bundle:
    """The contents of a bundle file."""

    manifest: Manifest
    tflite: bytes
    """The int8 network, as a TFLite flatbuffer."""
    arrays: dict[str, np.ndarray]
    """The self-test references, the float weights and the float graph, by name without `.npy`."""
    digest: str = ""
    """A short hash of the stored manifest and network. Empty if they have not been stored."""

    @property
    def model_id(self) -> str:
        """The name, creation date and digest, joined by hyphens. Empty parts are omitted."""
        parts = [self.manifest.name, self.manifest.creation_date, self.digest]
        return "-".join(part for part in parts if part)


def compute_short_hash(content: bytes) -> str:
    """Return the first 8 hexadecimal digits of the SHA-256 hash of `content`."""
    return hashlib.sha256(content).hexdigest()[:8]


class _FormatHeader(msgspec.Struct):
    """The manifest keys that are common to all format versions."""

    format: str = ""
    format_version: int = 0


def read_bundle(path: Path, expected_format: str = BUNDLE_FORMAT) -> Bundle:
    """Read the bundle file at `path`, without running its self-test.

    Args:
        path: The bundle file.
        expected_format: `BUNDLE_FORMAT`, or `TIMING_FORMAT` for an untrained benchmark network.

    Raises:
        BundleError: The file is unreadable, corrupt or too large, or has another format or a newer
            format version.
    """
    try:
        members = _read_members(path)
        _validate_format(path, members.get(MANIFEST_MEMBER, b"{}"), expected_format)

        arrays = {
            name.removesuffix(".npy"): np.lib.format.read_array(io.BytesIO(content))
            for name, content in members.items()
            if name.endswith(".npy")
        }
        manifest = msgspec.json.decode(members[MANIFEST_MEMBER], type=Manifest)
        return Bundle(manifest, members[NETWORK_MEMBER], arrays, _compute_digest(members))
    except OSError as error:
        raise BundleError(f"{path}: cannot read the bundle: {error.strerror or error}") from error
    except KeyError as error:
        raise BundleError(f"{path}: damaged bundle: the member {error} is missing") from error
    except _DECODE_ERRORS as error:
        raise BundleError(f"{path}: damaged, or not a dasedge bundle: {error}") from error


def write_bundle(bundle: Bundle, path: Path) -> Bundle:
    """Write `bundle` to `path` atomically, in the current format version.

    Returns:
        A copy of `bundle` whose `digest` is that of the new file.
    """
    manifest = msgspec.structs.replace(bundle.manifest, format_version=FORMAT_VERSION)
    members = {
        MANIFEST_MEMBER: msgspec.json.format(msgspec.json.encode(manifest)),
        NETWORK_MEMBER: bundle.tflite,
    }
    for name, array in bundle.arrays.items():
        array_buffer = io.BytesIO()
        np.save(array_buffer, array, allow_pickle=False)
        members[f"{name}.npy"] = array_buffer.getvalue()

    with open_atomic(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            # A default ZipInfo has a fixed timestamp, so equal bundles produce identical files.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return replace(bundle, digest=_compute_digest(members))


def _read_members(path: Path) -> dict[str, bytes]:
    """Return the content of each member of the archive, after checking their total size."""
    with zipfile.ZipFile(path) as archive:
        unpacked_bytes = sum(member.file_size for member in archive.infolist())
        if unpacked_bytes > MAX_UNPACKED_BYTES:
            raise BundleError(
                f"{path}: the bundle unpacks to {unpacked_bytes:,} bytes; expected at most "
                f"{MAX_UNPACKED_BYTES >> 20} MB"
            )
        return {name: archive.read(name) for name in archive.namelist()}


def _validate_format(path: Path, manifest_json: bytes, expected_format: str) -> None:
    """Raise BundleError unless the manifest has `expected_format` and a supported version."""
    header = msgspec.json.decode(manifest_json, type=_FormatHeader)
    if header.format != expected_format:
        if header.format == TIMING_FORMAT:
            raise BundleError(
                f"{path}: this is an untrained network for timing only, and cannot detect events"
            )
        raise BundleError(
            f"{path}: not a dasedge bundle: the format in {MANIFEST_MEMBER} is "
            f"{header.format!r:.40}, expected {expected_format!r}"
        )
    if header.format_version > FORMAT_VERSION:
        raise BundleError(
            f"{path}: bundle format_version {header.format_version} is newer than the latest "
            f"supported version, {FORMAT_VERSION}; upgrade dasedge"
        )


def _compute_digest(members: dict[str, bytes]) -> str:
    return compute_short_hash(members[MANIFEST_MEMBER] + members[NETWORK_MEMBER])

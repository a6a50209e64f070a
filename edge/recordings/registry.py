"""Lists the supported file formats. Adding a format needs one reader and one entry here."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from edge.recordings.formats import arrays, audio, binary, hdf5, segy, seismic, sintela, tdms, text
from edge.recordings.raw_recording import RawRecording
from edge.recordings.recording import FileOptions


class FileFormat(NamedTuple):
    """How the files of one format are identified and read."""

    read: Callable[[Path, FileOptions], RawRecording]
    suffixes: tuple[str, ...]
    """The lower-case suffixes that identify the format if no signature matches."""
    signature: bytes | None = None
    """A regular expression that is matched at the start of the file."""
    requires_signature: bool = False
    """Whether a file that has one of `suffixes`, but not the signature, is damaged."""
    may_lack_rate: bool = False
    may_have_start_time: bool = True
    is_loaded_whole: bool = False
    """Whether opening a file reads all of its samples."""


TEXT = FileFormat(
    read=text.read_text,
    suffixes=(".csv", ".tsv", ".txt", ".log", ".lvm", ".asc"),
    may_lack_rate=True,
    is_loaded_whole=True,
)
BINARY = FileFormat(binary.read_binary, (".das", ".raw"))
NPZ = FileFormat(arrays.read_npz, (".npz",), is_loaded_whole=True)
MINISEED = FileFormat(
    read=seismic.read_miniseed,
    suffixes=(".mseed", ".miniseed"),
    signature=rb"[\d \0]{6}[DRQM][ \0][\w \0-]{12}.?[\x07\x08]",
    is_loaded_whole=True,
)

# The first signature that matches applies. A MATLAB 7.3 file also has the HDF5 signature.
FORMATS = (
    FileFormat(arrays.read_mat, (".mat",), rb"MATLAB", may_lack_rate=True, is_loaded_whole=True),
    FileFormat(
        read=hdf5.read_hdf5,
        suffixes=(".h5", ".hdf5", ".jld2"),
        signature=hdf5.SIGNATURE,
        requires_signature=True,
    ),
    FileFormat(
        read=arrays.read_npy,
        suffixes=(".npy",),
        signature=rb"\x93NUMPY",
        may_lack_rate=True,
        may_have_start_time=False,
    ),
    FileFormat(tdms.read_tdms, (".tdms",), rb"TDSm", requires_signature=True),
    FileFormat(
        read=audio.read_audio,
        suffixes=(".wav", ".flac"),
        signature=rb"(RIFF|RIFX|RF64|BW64)....WAVE|riff\x2e\x91|ID3.*fLaC|fLaC|FORM....AIF",
        requires_signature=True,
        may_have_start_time=False,
    ),
    FileFormat(
        read=seismic.read_seg2,
        suffixes=(".sg2", ".seg2"),
        signature=rb"\x55\x3a\x01\x00|\x3a\x55\x00\x01",
        is_loaded_whole=True,
    ),
    FileFormat(sintela.read_sintela, (), sintela.SIGNATURE),
    FileFormat(segy.read_segy, (".segy", ".sgy")),
    MINISEED,
    NPZ,
    TEXT,
    BINARY,
)
FORMATS_BY_SUFFIX = {
    suffix: file_format for file_format in FORMATS for suffix in file_format.suffixes
}
# A .dat file may be text or binary, so that suffix identifies no format.
TEXT_SUFFIXES = (*TEXT.suffixes, ".dat")


def find_format_by_suffix(path: Path) -> FileFormat:
    """Return the probable format of `path` without opening it."""
    suffix = path.suffix.lower()
    return TEXT if suffix in TEXT_SUFFIXES else FORMATS_BY_SUFFIX.get(suffix, BINARY)

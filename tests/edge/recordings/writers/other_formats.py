"""The writers of the formats that are not based on HDF5."""

import struct
from datetime import timedelta

import numpy as np
import pytest

from edge.recordings.clip import Clip, write_clip
from edge.recordings.recording import FileOptions
from edge.site.packet_layout import HeaderField, PacketLayout
from tests.edge.recordings.writers.hdf5_formats import build_silixa_properties
from tests.edge.recordings.writers.registry import register_writer
from tests.helpers import EPOCH_S

PACKET_ROWS = 50
SINTELA_STRAIN_RATE_TYPE = 4


@register_writer(".npy")
def write_npy(path, reference):
    np.save(path, reference.samples)


@register_writer(".npy")
def write_column_major_npy(path, reference):
    np.save(path, np.asfortranarray(reference.samples))


@register_writer(".npz", "rate", "start")
def write_clip_npz(path, reference):
    clip = Clip(reference.samples, reference.rate_hz, spacing_m=5, start_ns=EPOCH_S * 10**9)
    write_clip(clip, path)


@register_writer(".npz", "rate", "start", "timestamps")
def write_npz(path, reference):
    np.savez(path, signal=reference.samples, t=reference.unix_s)


@register_writer(".mat", "rate", "timestamps")
def write_mat_struct(path, reference):
    struct = {"signal": reference.samples.T, "Fs": float(reference.rate_hz), "gain": [1, 2]}
    pytest.importorskip("scipy.io").savemat(path, {"rec": struct, "t": reference.elapsed_s})


@register_writer(".wav", "rate")
def write_wav(path, reference):
    pytest.importorskip("soundfile").write(path, reference.samples, reference.rate_hz)


@register_writer(".dat", "rate", "timestamps")
def write_text_with_dat_suffix(path, reference):
    channel_names = [f"s{channel}" for channel in range(reference.channel_count)]
    header = " ".join(["time_s", *channel_names])
    np.savetxt(path, np.c_[reference.elapsed_s, reference.samples], fmt="%.6f", header=header)


@register_writer(".lvm", "rate", "timestamps")
def write_labview_text(path, reference):
    channel_names = [f"ai{channel}" for channel in range(reference.channel_count)]
    header_lines = [
        "LabVIEW Measurement\t",
        f"Channels\t{reference.channel_count}",
        "***End_of_Header***",
        "\t".join(["X_Value", *channel_names, "Comment"]),
    ]
    table = np.c_[reference.elapsed_s, reference.samples]
    np.savetxt(path, table, fmt="%.6f", delimiter="\t", header="\n".join(header_lines), comments="")


@register_writer(".csv", "rate", "start", "timestamps")
def write_long_format_csv(path, reference):
    lines = ["time,Sensor ID,value\n"]
    for elapsed_s, row in zip(reference.elapsed_s, reference.samples, strict=True):
        time = reference.local_start_time + timedelta(seconds=elapsed_s)
        timestamp = time.isoformat("T", "microseconds")
        lines += [f"{timestamp},S{channel},{value}\n" for channel, value in enumerate(row)]
    path.write_text("".join(lines))


def write_tdms(path, reference, root_properties, channel_properties, version=4713):
    """Write a TDMS file that has one group, with its samples divided among three segments."""
    nptdms = pytest.importorskip("nptdms")
    with nptdms.TdmsWriter(path, version=version) as file:
        file.write_segment([nptdms.RootObject(root_properties)])
        for segment_samples in np.array_split(reference.samples, 3):
            channels = [
                nptdms.ChannelObject("log", f"ai{channel}", samples, channel_properties)
                for channel, samples in enumerate(segment_samples.T)
            ]
            file.write_segment(channels)


@register_writer(".tdms", "rate", "start")
def write_legacy_daq_tdms(path, reference):
    start_time = np.datetime64(EPOCH_S, "s").astype("M8[us]")
    properties = {"wf_increment": 1 / reference.rate_hz, "wf_start_time": start_time}
    write_tdms(path, reference, root_properties={}, channel_properties=properties, version=4712)


@register_writer(".tdms", "rate", "start", "origin")
def write_segmented_silixa_tdms(path, reference):
    start_time = np.datetime64(EPOCH_S, "s").astype("M8[us]")
    properties = build_silixa_properties(reference) | {"GPSTimeStamp": start_time}
    write_tdms(path, reference, root_properties=properties, channel_properties={})


def write_segy(path, reference, endian="big", year=2027, traces_per_record=None):
    """Write a SEG-Y file of int16 traces, in one record unless `traces_per_record` is given."""
    segyio = pytest.importorskip("segyio")
    fields = segyio.su
    spec = segyio.spec()
    spec.samples = np.arange(len(reference.samples))
    spec.format = 3
    spec.tracecount = reference.channel_count
    spec.endian = endian

    with segyio.create(path, spec) as file:
        for channel, trace in enumerate(reference.samples.T):
            file.header[channel] = {
                fields.year: year,
                fields.day: 15,
                fields.hour: 8,
                fields.fldr: channel // (traces_per_record or reference.channel_count),
            }
            file.trace[channel] = trace.copy()
        file.bin[fields.hdt] = round(1e6 / reference.rate_hz)


@register_writer(".sgy", "start")
def write_little_endian_segy(path, reference):
    write_segy(path, reference, endian="little")


@register_writer(".segy")
def write_undated_segy(path, reference):
    write_segy(path, reference, year=0)


@register_writer(".001", "rate", "start", "timestamps")
def write_miniseed(path, reference):
    obspy = pytest.importorskip("obspy")
    rows_after_gaps = np.flatnonzero(np.diff(reference.sample_indices) > 1) + 1
    traces = []
    for rows in np.split(np.arange(len(reference.sample_indices)), rows_after_gaps):
        for channel in range(reference.channel_count):
            header = {
                "sampling_rate": reference.rate_hz,
                "station": f"S{channel}",
                "starttime": reference.unix_s[rows[0]],
            }
            traces.append(obspy.Trace(reference.samples[rows, channel].astype("i4"), header))
    obspy.Stream(traces).write(str(path), "MSEED")


@register_writer(".dat", "rate")
def write_seg2(path, reference):
    pytest.importorskip("obspy")

    def pack_fields(dtypes, *values):
        return np.array([values], dtypes).tobytes()

    def pack_strings(*texts):
        """Encode each text with a length prefix and a terminator, and end the list with a zero."""
        encoded_texts = [
            pack_fields("<u2,", len(text) + 3) + text.encode() + b"\0" for text in texts
        ]
        return b"".join(encoded_texts) + b"\0\0"

    row_count, trace_count = reference.samples.shape
    # The fields are the block ID, block size, data size, sample count and format code (int16).
    trace_fields = pack_fields("<u2,<u2,<u4,<u4,u1", 0x4422, 96, 2 * row_count, row_count, 1)
    trace_strings = pack_strings(f"SAMPLE_INTERVAL {1 / reference.rate_hz}")
    trace_descriptor = trace_fields.ljust(32, b"\0") + trace_strings.ljust(64, b"\0")
    traces = b"".join(trace_descriptor + trace.tobytes() for trace in reference.samples.T)

    # The fields are the block ID, revision, pointer table size and trace count, and then the length
    # and value of the string terminator and of the line terminator.
    file_fields = pack_fields(
        "<u2,<u2,<u2,<u2,u1,<u2,u1,<u2", 0x3A55, 1, 4 * trace_count, trace_count, 1, 0, 1, 10
    )
    file_strings = pack_strings("ACQUISITION_DATE 15/JAN/2027", "ACQUISITION_TIME 08:00:00")
    first_trace_offset = 32 + 4 * trace_count + len(file_strings)
    trace_offsets = first_trace_offset + (96 + 2 * row_count) * np.arange(trace_count)
    pointer_table = trace_offsets.astype("<u4").tobytes()
    path.write_bytes(file_fields.ljust(32, b"\0") + pointer_table + file_strings + traces)


@register_writer(".bin")
def write_headerless_binary(path, reference):
    reference.samples.astype(">i2").tofile(path)
    layout = PacketLayout(sample_type="int16", byte_order="big")
    return FileOptions(layout=layout, channel_count=reference.channel_count)


@register_writer(".raw", "timestamps")
def write_packet_capture(path, reference):
    start_indices = reference.sample_indices[::PACKET_ROWS]
    blocks = reference.samples.reshape(-1, PACKET_ROWS, reference.channel_count)
    packets = [
        b"\xa5\x5a" + np.uint32(start_index).tobytes() + block.tobytes()
        for start_index, block in zip(start_indices, blocks, strict=True)
    ]
    path.write_bytes(b"".join(packets))

    layout = PacketLayout(
        sample_type="int16",
        sync="a55a",
        header_bytes=6,
        counter=HeaderField(offset=2, bytes=4),
        packet_steps=PACKET_ROWS,
    )
    return FileOptions(layout=layout, channel_count=reference.channel_count)


@register_writer(".raw", "rate", "start", "timestamps", "origin")
def write_sintela(path, reference):
    # The file has every second channel of the interrogator.
    spacing_m = reference.spacing_m / 2
    with path.open("wb") as file:
        for row in range(0, len(reference.samples), PACKET_ROWS):
            header = struct.pack(
                "<IIIQQIIff8xII16xB19x",
                *(0x11223344, 96, 3, reference.sample_indices[row], reference.unix_ns[row]),
                *(reference.channel_count, PACKET_ROWS, reference.rate_hz, spacing_m),
                *(round(reference.positions_m[0] / spacing_m), 2, SINTELA_STRAIN_RATE_TYPE),
            )
            file.write(header + reference.samples[row:][:PACKET_ROWS].astype("<f4").tobytes())

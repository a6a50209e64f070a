"""The writers of the formats that are based on HDF5."""

from datetime import timedelta

import numpy as np
import pytest

from tests.edge.recordings.writers.registry import register_writer
from tests.helpers import EPOCH_S

FEBUS_BLOCK_ROWS = 500


def create_hdf5_file(path):
    """Open a new HDF5 file at `path` for writing, or skip the test if h5py is not installed."""
    return pytest.importorskip("h5py").File(path, "w")


@register_writer(".h5", "rate", "start", "timestamps", "origin", "distances")
def write_plain_hdf5(path, reference):
    with create_hdf5_file(path) as file:
        file.create_dataset("run/acoustic", data=reference.samples, compression="gzip")
        file["run/time"] = reference.unix_s
        file["distance"] = reference.positions_m / 1000
        file["distance"].attrs["units"] = "km"
        file["run/acoustic"].attrs.update(reference.attributes)


@register_writer(".hdf", "rate", "start")
def write_hdf5_with_attributes(path, reference):
    with create_hdf5_file(path) as file:
        file["data"] = reference.samples
        file.attrs.update(
            sampling_rate=reference.rate_hz, start_time=reference.local_start_time.isoformat()
        )


@register_writer(".h5", "rate", "start", "timestamps", "origin", "distances")
def write_dasdae(path, reference):
    dascore = pytest.importorskip("dascore")
    coordinates = {
        "distance": dascore.get_coord(data=reference.positions_m, units="m"),
        "time": reference.unix_ns.astype("M8[ns]"),
    }
    attributes = {f"data_{name}": value for name, value in reference.attributes.items()}
    patch = dascore.Patch(reference.samples.T, coordinates, tuple(coordinates), attributes)
    dascore.write(patch, path, "DASDAE")


@register_writer(".h5", "rate", "start", "timestamps", "origin")
def write_prodml(path, reference):
    with create_hdf5_file(path) as file:
        acquisition = file.create_group("Acquisition")
        acquisition.attrs.update(
            {
                "schemaVersion": "2.1",
                "SpatialSamplingInterval": reference.spacing_m,
                "SpatialSamplingInterval.uom": "m",
                "StartLocusIndex": 0,
            }
        )
        group = acquisition.create_group("Raw[0]")
        group.attrs.update(
            OutputDataRate=reference.rate_hz,
            StartLocusIndex=reference.positions_m[0] / reference.spacing_m,
            RawDataUnit=reference.attributes.get("units", ""),
        )
        group["RawData"] = reference.samples
        group["RawDataTime"] = (reference.unix_ns + 500) // 1000
        group["RawDataTime"].attrs["PartStartTime"] = reference.local_start_time.isoformat()


@register_writer(".hdf5", "rate", "start", "timestamps", "origin")
def write_unfinished_terra15(path, reference):
    """Write a Terra15 file whose last 50 preallocated rows are still zero."""
    with create_hdf5_file(path) as file:
        file.attrs.update(
            file_version=6,
            file_start_computer_time=EPOCH_S,
            dx=reference.spacing_m,
            sensing_range_start=reference.positions_m[0],
            data_product="strainrate",
        )
        file["data_product/data"] = np.pad(reference.samples, ((0, 50), (0, 0)))
        file["data_product/gps_time"] = np.pad(reference.unix_s, (0, 50))
        file["data_product/data"].attrs["dT"] = 1 / reference.rate_hz


def write_febus(path, reference, blocks, dataset_name="StrainRate", **zone_attributes):
    """Write a Febus file of `blocks`, which has shape (block, row, channel).

    Blocks start every `FEBUS_BLOCK_ROWS` rows. Any further rows in a block are overlap, which is
    divided equally between its two ends.
    """
    overlap_rows = blocks.shape[1] - FEBUS_BLOCK_ROWS
    time_origin_ms = -1000 * (overlap_rows / 2) / reference.rate_hz
    with create_hdf5_file(path) as file:
        source = file.create_group("fa1-1/Source1")
        source.attrs["WholeExtent"] = [0] * 6
        source["time"] = reference.unix_s[None, ::FEBUS_BLOCK_ROWS]
        source[f"Zone1/{dataset_name}"] = blocks
        source["Zone1"].attrs.update(
            Extent=[0, reference.channel_count - 1, 0, blocks.shape[1] - 1, 0, 0],
            Origin=[reference.positions_m[0], time_origin_ms, 0],
            Spacing=[reference.spacing_m, 1000 / reference.rate_hz, 1],
            **zone_attributes,
        )


@register_writer(".h5", "rate", "start", "timestamps", "origin")
def write_legacy_febus(path, reference):
    blocks = reference.samples.reshape(-1, FEBUS_BLOCK_ROWS, reference.channel_count)
    write_febus(path, reference, blocks, SamplingRate=reference.rate_hz)


@register_writer(".h5", "rate", "start", "timestamps", "origin")
def write_febus_with_overlap(path, reference):
    blocks = reference.samples.reshape(-1, FEBUS_BLOCK_ROWS, reference.channel_count)
    padded_blocks = np.pad(blocks, ((0, 0), (250, 250), (0, 0)))
    write_febus(path, reference, padded_blocks, Version="2.3.21")


@register_writer(".hdf5", "rate", "start", "origin", "distances")
def write_optodas(path, reference):
    datasets = {
        "data": reference.samples,
        "fileVersion": 8,
        "header/time": EPOCH_S,
        "header/channels": np.rint(reference.positions_m / 0.01).astype(int),
        "header/dimensionNames": [b"time", b"distance"],
        "header/dimensionUnits": [b"s", b"m"],
        "header/unit": reference.attributes.get("units", "rad/(s*m)"),
        "header/dimensionRanges/dimension0/min": 0,
        "header/dimensionRanges/dimension0/unitScale": 1 / reference.rate_hz,
        "header/dimensionRanges/dimension1/unitScale": 0.01,
    }
    with create_hdf5_file(path) as file:
        file.update(datasets)


@register_writer(".h5", "rate", "start", "origin")
def write_ap_sensing(path, reference):
    scalars = {
        "DAQ/PositionStart": reference.positions_m[0],
        "DAQ/PositionEnd": reference.positions_m[-1] + reference.spacing_m,
        "Metadata/Timestamp": reference.local_start_time.isoformat()[:19],
        "Metadata/Timezone": "UTC-5",
        "ProcessingServer/DataRate": reference.rate_hz,
    }
    with create_hdf5_file(path) as file:
        file.attrs["FileVersion"] = 10
        file.update({name: [value] for name, value in scalars.items()})
        file["DAS"] = reference.samples


def build_silixa_properties(reference):
    """Return the Silixa properties for the sample rate and the distances of `reference`."""
    return {
        "SamplingFrequency[Hz]": float(reference.rate_hz),
        "SpatialResolution[m]": reference.spacing_m / 2,
        "Fibre Length Multiplier": 2.0,
        "Start Distance (m)": float(reference.positions_m[0]),
    }


@register_writer(".h5", "rate", "start", "origin")
def write_silixa_hdf5(path, reference):
    with create_hdf5_file(path) as file:
        file["Acoustic"] = reference.samples
        file["Acoustic"].attrs.update(
            build_silixa_properties(reference), GPSTimeStamp="15/01/2027 08:00:00.0 (UTC)"
        )


@register_writer(".h5", "rate", "start", "timestamps", "spacing")
def write_das_rcn(path, reference):
    pytest.importorskip("dascore")
    with create_hdf5_file(path) as file:
        file["DasRawData/RawData"] = reference.samples
        file["DasRawData/DasTimeArray"] = reference.unix_ns
        file["DasRawData/RawData"].attrs["DasDimensions"] = ["time step", "locus"]
        file.create_group("DasMetadata/Interrogator/Acquisition").attrs.update(
            SpatialSamplingInterval=str(reference.spacing_m),
            SpatialSamplingIntervalUnit="meters",
            GaugeLength="10",
            GaugeLengthUnit="meters",
            UnitOfMeasure="NaN",
        )
        file["DasMetadata/Interrogator"].attrs["SerialNumber"] = "1"
        file["DasMetadata"].attrs.update(
            MetadataStandard="DAS-RCN v1.10", RawDataStandard="PRODML v2.2"
        )


@register_writer(".h5", "rate", "start", "origin")
def write_neubrex(path, reference):
    pytest.importorskip("dascore")
    attributes = {
        "NEUBRESCOPE.DAS.Model": "S4000",
        "StartPosition": reference.positions_m[0],
        "StopPosition": 0,
        "SpatialSamplingInterval": reference.spacing_m,
        "StartStopPositionUnit": "m",
        "GPSTimeStamp(UTC)": "2027-01-15T08:00:00",
        "CPUTimeStamp(UTC)": "",
        "TimeSamplingInterval(seconds)": 1 / reference.rate_hz,
        "TimeDecimationFilter": 0,
        "DistanceDecimationFilter": 0,
        "DataPhysicalUnit": "radian/s",
    }
    with create_hdf5_file(path) as file:
        file["Acoustic"] = reference.samples
        file["Acoustic"].attrs.update(attributes)


@register_writer(".h5", "rate", "start", "timestamps", "origin")
def write_channel_major_prodml_in_nanoseconds(path, reference):
    write_prodml(path, reference)
    with pytest.importorskip("h5py").File(path, "a") as file:
        group = file["Acquisition/Raw[0]"]
        del group["RawData"]
        group["RawData"] = reference.samples.T
        group["RawDataTime"][:] = reference.unix_ns
        file.create_group("Acquisition/Raw[1]")


@register_writer(".hdf5", "rate", "start", "origin", "distances")
def write_optodas_version_7(path, reference):
    with create_hdf5_file(path) as file:
        file["data"] = reference.samples
        file["fileVersion"] = 7
        header = file.create_group("header")
        header.update(time=EPOCH_S, dt=1 / reference.rate_hz, dx=0.01, unit="rad/m/s")
        header["channels"] = np.rint(reference.positions_m / 0.01).astype(int)


@register_writer(".hdf5", "rate", "start", "timestamps", "spacing")
def write_uptech(path, reference):
    with create_hdf5_file(path) as file:
        file["Acquisition/StrainRate"] = reference.samples
        file["Acquisition/Time"] = reference.unix_s
        file["Acquisition/StrainRate"].attrs.update(
            acquisition_frequency=reference.rate_hz,
            sampling_interval=reference.spacing_m,
            fiber_length=50.0,
            gauge_length=10.0,
            spatial_resolution=2.0,
        )


def format_end_time(reference):
    """Return the time at which `reference` ends, in ISO 8601 format."""
    duration = timedelta(seconds=len(reference.samples) / reference.rate_hz)
    return (reference.local_start_time + duration).isoformat()


@register_writer(".h5", "rate", "start", "origin")
def write_optasense_odh4(path, reference):
    first_channel = round(reference.positions_m[0] / reference.spacing_m)
    with create_hdf5_file(path) as file:
        file["raw_data"] = reference.samples.T
        file.attrs["sampling rate Hz"] = reference.rate_hz
        file.attrs["channel spacing m"] = reference.spacing_m
        file.attrs.update(
            channel_start=first_channel,
            channel_end=first_channel + reference.channel_count,
            starttime=reference.local_start_time.isoformat(),
            endtime=format_end_time(reference),
        )


@register_writer(".h5", "rate", "start", "spacing")
def write_ai4eps(path, reference):
    with create_hdf5_file(path) as file:
        file["data"] = reference.samples.T
        file["data"].attrs.update(
            dt_s=1 / reference.rate_hz,
            dx_m=reference.spacing_m,
            begin_time=reference.local_start_time.isoformat(),
            end_time=format_end_time(reference),
        )


@register_writer(".h5", "rate", "start", "origin")
def write_hdf5_with_numbers_as_text(path, reference):
    with create_hdf5_file(path) as file:
        file["raw_das_data"] = reference.samples
        file["raw_das_data"].attrs.update(
            sampling_frequency_Hz=str(reference.rate_hz),
            spatial_resolution_m=str(reference.spacing_m / 2),
            fibre_length_multiplier="2.0",
            start_distance_m=str(reference.positions_m[0]),
            starttime=str(EPOCH_S),
        )


@register_writer(".nc", "rate", "start", "timestamps", "origin", "distances")
def write_channel_major_netcdf(path, reference):
    xarray = pytest.importorskip("xarray")
    coordinates = {
        "time": reference.unix_ns.astype("M8[ns]"),
        "distance": ("distance", reference.positions_m, {"units": "m"}),
    }
    array = xarray.DataArray(reference.samples.T, coordinates, ("distance", "time"), name="das")
    array.to_netcdf(path, engine="h5netcdf")


@register_writer(".nc", "rate", "start", "timestamps", "origin", "distances")
def write_xdas_with_interpolated_coordinates(path, reference):
    xdas = pytest.importorskip("xdas")
    last_rows = np.flatnonzero(np.diff(reference.sample_indices) > 1)
    tie_rows = np.unique([0, *last_rows, *(last_rows + 1), len(reference.samples) - 1])
    time = {"tie_indices": tie_rows, "tie_values": reference.unix_ns[tie_rows].astype("M8[ns]")}
    distance = {"tie_indices": range(reference.channel_count), "tie_values": reference.positions_m}
    xdas.DataArray(reference.samples, {"time": time, "distance": distance}).to_netcdf(path)


@register_writer(".nc", "rate", "start", "origin")
def write_xdas_with_sampled_coordinates(path, reference):
    xdas = pytest.importorskip("xdas")
    time = {
        "tie_values": reference.unix_ns[:1].astype("M8[ns]"),
        "tie_lengths": [len(reference.samples)],
        "sampling_numerator": np.timedelta64(10**9, "ns"),
        "sampling_denominator": reference.rate_hz,
    }
    distance = {
        "tie_values": reference.positions_m[:1],
        "tie_lengths": [reference.channel_count],
        "sampling_interval": reference.spacing_m,
    }
    xdas.DataArray(reference.samples.T, {"distance": distance, "time": time}).to_netcdf(path)

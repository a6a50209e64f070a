"""Tests the console's HTTP API against a running daemon, without a browser."""

import base64
import json
import socket

import httpx
import numpy as np

from calibration.data.layouts import open_data_set
from edge.core.clock import format_utc_time
from edge.storage.transactions import open_transaction
from edge.testing.daemon_process import DaemonProcess
from tests.edge.harness import PERIMETER_SITE_OPTIONS, write_clip_segments
from tests.helpers import (
    EPOCH_S,
    filter_alarm_starts,
    pack_frames,
    process_streams,
    run_command,
    send_datagrams,
    wait_until,
    write_site_file,
)


def create_api_client(daemon):
    """Create a client for the API of `daemon` that sends the console's origin with each request."""
    console_url = daemon.ready_record["console"]
    return httpx.Client(base_url=f"{console_url}api/", headers={"Origin": console_url.rstrip("/")})


def decode_image(image):
    """Decode an image from the API to a uint8 array with shape (height, width)."""
    return np.frombuffer(base64.b64decode(image["bytes"]), "u1").reshape(image["height"], -1)


def test_api_rejects_invalid_requests_and_stalled_client_does_not_block_alarms(tmp_path, samples):
    with DaemonProcess("--feed=udp://127.0.0.1:0", "--console=0") as daemon:
        console_url = daemon.ready_record["console"]
        client = httpx.Client(base_url=f"{console_url}api/")
        origin_headers = {"Origin": console_url.rstrip("/")}

        # This client sends many requests, and never reads a response.
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as stalled_socket:
            request_bytes = b"GET /page/waterfall.js HTTP/1.1\r\nHost: localhost\r\n\r\n"
            stalled_socket.sendall(request_bytes * 2000)
            send_datagrams(daemon.url, pack_frames(samples, 200))
            wait_until(lambda: len(filter_alarm_starts(daemon.records)) == 3)

        for headers, body, expected_status_code in [
            ({}, b'{"ids": [1]}', 403),
            ({"Origin": "http://other.example"}, b'{"ids": [1]}', 403),
            (origin_headers, b'{"ids": "1"}', 400),
            (origin_headers, b"[" * 9000, 400),
            (origin_headers, b" " * 99_000, 413),
            (origin_headers, b'{"ids": [9]}', 409),
        ]:
            response = client.post("acknowledge", headers=headers, content=body)
            assert response.status_code == expected_status_code
        assert client.get("alarms").json()["unacknowledged"] == 3
        assert client.post("acknowledge", headers=origin_headers, json={"ids": [1]}).is_success
        filtered_alarms = client.get("alarms?only=unacknowledged&before=3").json()["alarms"]
        assert [alarm["id"] for alarm in filtered_alarms] == [2]

        assert client.get("status", headers={"Host": "other.example"}).status_code == 403
        for invalid_query in (
            "waterfall?width=99999",
            "waterfall?first=4",
            "waterfall?since=2027-01-01",
            "signal?channel=x",
            "alarms?colour=red",
        ):
            assert client.get(invalid_query).status_code == 400
        assert client.get("alarms/99/evidence").status_code == 404

        csv_path = tmp_path / "alarms.csv"
        state_directory = daemon.ready_record["state"]
        run_command("edge-daemon", "alarms", "--state", state_directory, "--csv", csv_path)
        assert client.get("alarms.csv").content == csv_path.read_bytes()
        assert len(client.get("alarms.csv").text.splitlines()) == 4


def test_waterfall_retains_rows_from_before_sender_restart(samples):
    with DaemonProcess("--feed=udp://127.0.0.1:0", "--console=0") as daemon:
        client = create_api_client(daemon)

        def count_monitored_rows():
            return decode_image(client.get("waterfall").json()["image"]).any(axis=1).sum()

        for stream_id in (1, 2):
            send_datagrams(daemon.url, pack_frames(samples, 200, stream_id=stream_id))
        wait_until(lambda: client.get("status").json()["feed"]["restarts"], timeout_s=30)
        # Each stream is 12 s long, which is at most 48 rows.
        wait_until(lambda: count_monitored_rows() > 90)


def test_history_is_served_and_labelled_spans_are_exported_for_training(tmp_path, line):
    site_path = write_site_file(tmp_path, **PERIMETER_SITE_OPTIONS)
    process_streams(tmp_path / "state", "perimeter", [line], rate_hz=1000, spacing_m=5)
    span_fields = {"label": "Digging", "first_channel": 28, "last_channel": 32}

    with DaemonProcess(str(site_path), "--console=0") as daemon:
        client = create_api_client(daemon)
        query = {
            "since": format_utc_time(EPOCH_S),
            "until": format_utc_time(EPOCH_S + 60),
            "height": 30,
            "width": 60,
        }
        history = client.get("waterfall", params=query).json()
        # The history covers only the first half of the minute.
        is_row_monitored = decode_image(history["image"]).all(axis=1).tolist()
        assert is_row_monitored[1:] == [True] * 14 + [False] * 15
        # Pixels above 128 exceed the threshold. Ten columns are 100 m, and the events are at 150 m
        # and 450 m.
        hit_columns = np.flatnonzero(decode_image(history["scores"])[14] > 128)
        assert set(hit_columns // 10) == {1, 4}

        history_span = span_fields | {"since_s": EPOCH_S + 11, "until_s": EPOCH_S + 25}
        assert client.post("spans", json=history_span).json() == {"id": 1, "has_samples": False}

        daemon.send_blocks([line], rate_hz=1000, speed=15)
        wait_until(lambda: client.get("status").json()["feed"]["samples"] == len(line))
        now_s = client.get("waterfall").json()["until_s"]
        buffered_span = span_fields | {"since_s": now_s - 19, "until_s": now_s - 5}
        assert client.post("spans", json=buffered_span).json()["has_samples"]

    # The recording provides the samples of the span that was stored without any.
    recording_directory = tmp_path / "recordings"
    export_directory = tmp_path / "labelled"
    write_clip_segments(recording_directory, line, 1000, 5, sample_ranges=[(0, 30_000)])
    # An earlier recording has another channel count, and so is a separate stream.
    earlier_path = recording_directory / "earlier.npz"
    np.savez(earlier_path, samples=line[:2000, :8], rate_hz=1000, start_ns=(EPOCH_S - 99) * 10**9)
    options = ["--export", export_directory, "--recordings", recording_directory]
    run_command("edge-daemon", "alarms", site_path, *options, check=True)

    training_files = open_data_set(export_directory, None, None).train
    assert len(training_files) == 2
    for training_file in training_files:
        (span,) = training_file.spans
        assert span.label == "digging"
        assert round(span.start_s) == 6
        assert round(span.end_s) == 20
        assert training_file.open_recording(None).first_channel == 4


def test_time_filters_accept_any_iso_time_and_a_blank_label_is_harmless(tmp_path, samples):
    zones = [{"name": "A", "channels": [0, 3]}]
    process_streams(tmp_path / "state", "tunnel", [samples[:8000]], rate_hz=4000, zones=zones)
    span = {"since_s": EPOCH_S, "until_s": EPOCH_S + 1, "first_channel": 0, "last_channel": 1}
    with DaemonProcess(str(write_site_file(tmp_path)), "--console=0") as daemon:
        client = create_api_client(daemon)
        for query, expected_count in [
            ({"since": "2027-01-15T09:59:00+02:00"}, 1),
            ({"since": "2027-01-15T08:00Z"}, 1),
            ({"since": "20270115"}, 1),
            ({"until": "2027-01-15T09:59:00+02:00"}, 0),
        ]:
            assert len(client.get("alarms", params=query).json()["alarms"]) == expected_count
            assert (
                len(client.get("alarms.csv", params=query).text.splitlines()) == 1 + expected_count
            )
        assert client.get("alarms?since=yesterday").status_code == 400
        assert client.get("alarms.csv").text.split()[-1].endswith(",A")
        assert client.post("spans", json=span | {"label": " "}).status_code == 400
        client.post("alarms/1/verdict", json={"verdict": "true"})

    # Release 0.3.0 stored such a span.
    with open_transaction(tmp_path / "state") as database:
        database.execute("INSERT INTO spans (span) VALUES (?)", [json.dumps(span | {"label": ""})])
    options = ["--state", tmp_path / "state", "--export", tmp_path / "clips"]
    assert run_command("edge-daemon", "alarms", *options).returncode == 0

"""Tests the webhook, and the delivery logic that it shares with MQTT and the notifications."""

import json
import random
import signal
import time
from contextlib import closing, contextmanager

import pytest

from edge.outputs import delivery
from edge.outputs.interface import OutputContext, Status
from edge.outputs.webhook import WebhookOutput
from edge.site.output_settings import Webhook
from edge.storage.journal import Journal
from edge.testing.daemon_process import DaemonProcess
from tests.edge.outputs.receivers import SECRET, list_alarm_events, serve_http
from tests.helpers import (
    filter_alarm_starts,
    filter_by_type,
    find_free_port,
    get_daemon_faults,
    pack_frames,
    send_datagrams,
    wait_until,
    write_site_file,
)


@contextmanager
def serve_webhook(port, initial_responses=(), should_reject=lambda _: False):
    """Run a webhook endpoint, and yield the list of the authorised records that it accepts.

    Args:
        port: The loopback port to listen on.
        initial_responses: The (delay in seconds, HTTP status) for each of the first requests.
        should_reject: Selects the records that get HTTP 400 after that. The others get HTTP 204.
    """
    pending_responses = list(initial_responses)
    accepted_records = []

    def handle_request(request, body):
        record = json.loads(body)
        if pending_responses:
            delay_s, status_code = pending_responses.pop(0)
            # This delay is the injected fault: a slow or unresponsive endpoint.
            time.sleep(delay_s)
        else:
            status_code = 400 if should_reject(record) else 204
        if status_code == 204 and request.headers["Authorization"] == f"Bearer {SECRET}":
            accepted_records.append(record)
        return status_code

    with serve_http(handle_request, port):
        yield accepted_records


def write_webhook_site_file(directory, port, token):
    """Write a site file for a webhook on `port`, and a file called "token" that holds `token`."""
    (directory / "token").write_text(token)
    webhook_toml = f'[webhook]\nurl = "http://127.0.0.1:{port}"\ntoken = {{ file = "token" }}'
    return write_site_file(directory, webhook_toml)


def test_failing_webhook_neither_blocks_detection_nor_loses_records(tmp_path, samples):
    port = find_free_port()
    (tmp_path / "url").write_text(f"http://127.0.0.1:{port}/{SECRET}\n")
    (tmp_path / "token").write_text(SECRET)
    webhook_toml = '[webhook]\nurl = { file = "url" }\ntoken = { file = "token" }\ntimeout_s = 0.5'
    site_path = str(write_site_file(tmp_path, webhook_toml))

    # The endpoint is down for the whole of the first run.
    with DaemonProcess(site_path) as first_daemon:
        send_datagrams(first_daemon.url, pack_frames(samples, 200))
        wait_until(lambda: ("output_failing", "open") in get_daemon_faults(first_daemon))
        assert first_daemon.stop()["alarms"] == 3

    # These are a timeout, a redirect, a slow success and an outage.
    initial_responses = [(2, 500), (0, 302), (0.2, 204), (0, 503)]
    with (
        serve_webhook(port, initial_responses) as accepted_records,
        DaemonProcess(site_path) as second_daemon,
    ):
        send_datagrams(second_daemon.url, pack_frames(samples, 200))
        wait_until(lambda: len(filter_alarm_starts(second_daemon.records)) == 3)
        wait_until(lambda: len(filter_alarm_starts(accepted_records)) == 6)
        second_daemon.stop()

    printed_records = first_daemon.records + second_daemon.records
    assert list_alarm_events(accepted_records) == list_alarm_events(printed_records)
    journal_bytes = b"".join(path.read_bytes() for path in tmp_path.glob("state/journal*"))
    assert SECRET not in str(printed_records)
    assert SECRET.encode() not in journal_bytes


def test_webhook_skips_persistently_rejected_record(tmp_path, samples):
    port = find_free_port()
    site_path = write_webhook_site_file(tmp_path, port, token=SECRET)

    def is_first_alarm_start(record):
        return record.get("id") == 1 and record["state"] == "start"

    with (
        serve_webhook(port, should_reject=is_first_alarm_start) as accepted_records,
        DaemonProcess(str(site_path)) as daemon,
    ):
        send_datagrams(daemon.url, pack_frames(samples, 200))
        wait_until(
            lambda: (
                len(filter_alarm_starts(accepted_records)) == 2
                and "starting with one for alarm 1" in str(accepted_records)
            )
        )
    assert [alarm["id"] for alarm in filter_alarm_starts(accepted_records)] == [2, 3]


def test_reload_applies_changed_webhook_token(tmp_path, samples):
    port = find_free_port()
    site_path = write_webhook_site_file(tmp_path, port, token="old")
    with serve_webhook(port) as accepted_records, DaemonProcess(str(site_path)) as daemon:
        (tmp_path / "token").write_text(SECRET)
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: filter_by_type(daemon.records, "reloaded"))
        send_datagrams(daemon.url, pack_frames(samples, 200))
        wait_until(lambda: len(filter_alarm_starts(accepted_records)) == 3)


def build_fault_records(messages):
    return [
        {"type": "fault", "kind": "k", "state": "clear", "message": str(message), "time": ""}
        for message in messages
    ]


@pytest.mark.parametrize("seed", range(4))
def test_random_outages_neither_drop_nor_reorder_records(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(delivery, "MIN_RETRY_DELAY_S", 0.001)
    monkeypatch.setattr(delivery, "MAX_RETRY_DELAY_S", 0.002)
    rng = random.Random(seed)
    failure_statuses = [301, 401, 403, 404, 410, 415, 429, 500, 502, 503]
    statuses = []
    for _ in range(30):
        statuses += [rng.choice(failure_statuses)] * rng.choice([0, 1, 8]) + [204]
    accepted_messages = []

    def handle_request(_request, body):
        status = statuses.pop(0)
        if status == 204:
            accepted_messages.append(int(json.loads(body)["message"]))
        return status

    with serve_http(handle_request) as url, closing(Journal(tmp_path, ["webhook"], 0)) as journal:
        context = OutputContext("site", journal, get_status=Status, get_site_view=None)
        with closing(WebhookOutput(Webhook(url=url), context)):
            journal.write(build_fault_records(range(30)))
            wait_until(lambda: len(accepted_messages) == 30)
    assert accepted_messages == list(range(30))


def test_output_that_is_removed_and_added_again_replays_nothing(tmp_path):
    for output_names in (["webhook"], []):
        with closing(Journal(tmp_path, output_names, 0)) as journal:
            journal.write(build_fault_records(["old"]))

    with closing(Journal(tmp_path, ["webhook"], 0)) as journal:
        journal.write(build_fault_records(["new"]))
        wait_until(lambda: journal.read_undelivered_entries("webhook"))
        assert journal.read_undelivered_entries("webhook")[0].record["message"] == "new"

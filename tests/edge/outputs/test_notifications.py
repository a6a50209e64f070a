"""Tests `[[notifications]]` against a real SMTP server, an HTTP receiver and a TCP listener."""

import email
import email.policy
import json
import socket
from urllib.parse import parse_qs, urlsplit
from xml.etree import ElementTree

import pytest
from aiosmtpd.controller import Controller
from hypothesis import given
from hypothesis import strategies as st

from edge.core.errors import SiteError
from edge.outputs import messages
from edge.outputs.notification import is_selected
from edge.outputs.senders import create_sender
from edge.site.output_settings import Notification
from edge.testing.daemon_process import DaemonProcess
from tests.edge.outputs.receivers import SECRET, serve_http
from tests.helpers import (
    filter_alarm_starts,
    find_free_port,
    pack_frames,
    run_command,
    send_datagrams,
    wait_until,
    write_site_file,
)

ZONE_NAME = 'Gate "A" & <B>'
ZONE_TOML = f"[[zones]]\nname = '{ZONE_NAME}'\nchannels = [0, 3]\n"


class SmtpHandler:
    """Collects the e-mails that an aiosmtpd server receives."""

    def __init__(self):
        self.emails = []

    async def handle_DATA(self, _server, _session, envelope):
        self.emails.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"


def test_each_incident_sends_one_email_one_request_and_one_line(tmp_path, samples):
    smtp_handler = SmtpHandler()
    smtp_server = Controller(smtp_handler, "127.0.0.1", find_free_port())
    email_url = f"mailto://127.0.0.1:{smtp_server.port}?from=board@site.test&to={SECRET}@site.test"
    (tmp_path / "url").write_text(email_url)
    requests = []

    def handle_request(request, body):
        requests.append((parse_qs(urlsplit(request.path).query), json.loads(body)))
        return 200

    with serve_http(handle_request) as url, socket.create_server(("127.0.0.1", 0)) as listener:
        tables_toml = f"""{ZONE_TOML}
            [[notifications]]
            url = {{ file = "url" }}
            labels = ["hammer"]
            [[notifications]]
            url = "{url}/preset?zone={{zone}}"
            template = '{{"zone": "{{zone}}", "id": {{id}}}}'
            zones = ['{ZONE_NAME}']
            [[notifications]]
            url = "tcp://127.0.0.1:{listener.getsockname()[1]}"
            template = "ALARM {{zone_number}} {{label}}"
            labels = ["hammer"]
        """
        with DaemonProcess(str(write_site_file(tmp_path, tables_toml))) as daemon:
            # The SMTP server is down at first, which must delay only the e-mails.
            send_datagrams(daemon.url, pack_frames(samples, 200))
            wait_until(lambda: len(requests) == 3 and "output_failing" in str(daemon.records))
            smtp_server.start()
            wait_until(lambda: len(smtp_handler.emails) == 3)
            daemon.stop()
        smtp_server.stop()
        assert listener.accept()[0].recv(100) == b"ALARM 0 hammer\r\n"

    assert requests == [({"zone": [ZONE_NAME]}, {"zone": ZONE_NAME, "id": n}) for n in (1, 2, 3)]
    assert len(smtp_handler.emails) == 3
    channel = filter_alarm_starts(daemon.records)[0]["channel"]
    first_email = smtp_handler.emails[0]
    assert first_email["Subject"] == f"CRITICAL site: hammer at channel {channel}, {ZONE_NAME}"
    assert f"{ZONE_NAME}, since 20" in first_email.get_body(["plain"]).get_content()
    assert SECRET not in str(daemon.records)


def test_only_unacknowledged_alarms_escalate_even_across_a_restart(tmp_path, samples):
    bodies = []

    def handle_request(_request, body):
        bodies.append(body.decode())
        return 200

    with serve_http(handle_request) as url:
        table_toml = f"""[[notifications]]
            url = "{url}"
            template = "{{id}}: {{title}}"
            labels = ["hammer"]
            after_s = 4
        """
        site_path = str(write_site_file(tmp_path, table_toml))
        with DaemonProcess(site_path) as daemon:
            send_datagrams(daemon.url, pack_frames(samples, 200))
            wait_until(lambda: len(filter_alarm_starts(daemon.records)) == 3)
        assert bodies == []

        run_command("edge-daemon", "alarms", site_path, "--ack", "2")
        with DaemonProcess(site_path):
            wait_until(lambda: len(bodies) == 2)
    assert [body.partition(".")[0] for body in bodies] == [
        "1: Not acknowledged after 4 s",
        "3: Not acknowledged after 4 s",
    ]


@pytest.mark.parametrize(
    ("record_fields", "filters", "is_expected"),
    [
        ({}, {}, True),
        ({"notify": False}, {}, False),
        ({}, {"min_severity": "critical"}, False),
        ({}, {"zones": ("B",)}, False),
        ({}, {"labels": ("digging",)}, False),
        ({"state": "update"}, {"zones": ("A",), "labels": ("walking",)}, True),
    ],
)
def test_filters_select_records(record_fields, filters, is_expected):
    record = {"notify": True, "state": "start", "severity": "warning", "zone": "A"}
    record |= {"label": "walking"} | record_fields
    assert is_selected(record, Notification(url="", **filters)) == is_expected


@given(st.text(st.characters(codec="utf-8")))
def test_values_stay_text_in_every_kind_of_template(value):
    def render_template(template):
        escape = messages.select_escape(messages.infer_content_type(template))
        return messages.render_template(template, {"zone": value}, escape)

    assert json.loads(render_template('{"zone": "{zone}"}')) == {"zone": value}
    assert parse_qs(render_template("zone={zone}"), keep_blank_values=True) == {"zone": [value]}
    element = ElementTree.fromstring(render_template('<a zone="{zone}"/>'))
    assert element.attrib == {"zone": messages.escape_line(value)}
    assert len(render_template("ALARM {zone}").splitlines()) == 1


@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        ({"url": f"unknown://{SECRET}"}, "not a valid Apprise URL"),
        ({"url": "tcp://127.0.0.1"}, "tcp://HOST:PORT"),
        ({"url": "tcp://127.0.0.1:1", "template": "{zome}"}, "no field {zome}"),
        ({"url": "http://{zone}/", "template": ""}, "field in its host"),
        ({"url": f"http://user:{SECRET}@127.0.0.1/", "template": ""}, "contains a password"),
    ],
)
def test_invalid_entry_names_its_cause_without_its_url(settings, expected_error):
    with pytest.raises(SiteError, match=expected_error) as error:
        create_sender(Notification(**settings))
    assert SECRET not in str(error.value)

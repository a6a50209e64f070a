"""Tests named users, their roles, and the history of their annotations."""

import httpx
import pytest

from edge.testing.daemon_process import DaemonProcess
from tests.helpers import (
    filter_alarm_starts,
    filter_by_type,
    pack_frames,
    parse_records,
    run_command,
    send_datagrams,
    wait_until,
    write_site_file,
)

ROLES_BY_NAME = {"Viv": "viewer", "Gil": "guard", "Sue": "supervisor"}


def get_token(name):
    return f"the-long-token-of-{name}"


@pytest.fixture
def daemon(tmp_path, samples):
    """A daemon with three alarms, a user of each role, and the shared token of the name "all"."""
    tables_toml = '[[zones]]\nname = "A"\nchannels = [0, 3]\n'
    tables_toml += '[console]\nport = 0\ntoken = { file = "all" }\n'
    for name, role in ROLES_BY_NAME.items():
        tables_toml += f'[[console.users]]\nname = "{name}"\nrole = "{role}"\n'
        tables_toml += f'token = {{ file = "{name}" }}\n'
    for name in ("all", *ROLES_BY_NAME):
        (tmp_path / name).write_text(get_token(name))
    with DaemonProcess(str(write_site_file(tmp_path, tables_toml))) as daemon:
        send_datagrams(daemon.url, pack_frames(samples, 200))
        wait_until(lambda: len(filter_alarm_starts(daemon.records)) == 3)
        yield daemon


def test_roles_limit_actions_and_annotations_keep_their_authors(daemon, tmp_path):
    def post_as(name, path, **body):
        headers = {"Authorization": f"Bearer {get_token(name)}"}
        url = f"{daemon.ready_record['console']}api/{path}"
        return httpx.post(url, json=body, headers=headers, trust_env=False).status_code

    suppression = {"zone": "A", "minutes": 5, "reason": "Roadworks"}
    assert post_as("Viv", "acknowledge", ids=[1]) == 403
    assert post_as("Gil", "suppress", **suppression) == 403
    assert post_as("Gil", "permits", zone="A", until="2099-01-01T00:00:00Z", reason="r") == 403
    assert post_as("Sue", "suppress", **suppression | {"reason": " "}) == 400
    assert post_as("Sue", "suppress", **suppression, operator="Gil") == 200
    assert post_as("all", "suppress", zone="A", minutes=0, operator="sue") == 403
    assert post_as("all", "suppress", zone="A", minutes=0) == 200
    assert post_as("Gil", "alarms/1/verdict", verdict="nuisance", note="A fox") == 200
    assert post_as("Sue", "alarms/1/verdict", verdict="true", note="A spade") == 200

    expected_annotations = [
        ("Gil", "acknowledge", None),
        ("Gil", "verdict", "nuisance"),
        ("Gil", "note", "A fox"),
        ("Sue", "verdict", "true"),
        ("Sue", "note", "A spade"),
    ]
    wait_until(lambda: len(filter_by_type(daemon.records, "annotation")) == 5)
    result = run_command("edge-daemon", "alarms", tmp_path / "site.toml", "--annotations", "--json")
    for records in (daemon.records, parse_records(result.stdout)):
        assert expected_annotations == [
            (record["operator"], record["action"], record.get("verdict") or record.get("note"))
            for record in filter_by_type(records, "annotation")
        ]
    assert filter_by_type(daemon.records, "suppression")[0]["operator"] == "Sue"


def test_page_offers_each_role_only_its_permitted_controls(daemon, open_page, expect):
    for name, role in ROLES_BY_NAME.items():
        page = open_page()
        page.goto(daemon.ready_record["console"])
        page.get_by_label("Token").fill(get_token(name))
        page.get_by_role("button", name="Continue").click()
        expect(page.locator("#operator")).to_have_text(name)
        page.click("#alarm-1")
        expect(page.locator("#verdict")).to_be_visible(visible=role != "viewer")
        expect(page.locator("#suppress-here")).to_be_visible(visible=role == "supervisor")
        if role == "guard":
            page.get_by_role("button", name="Mark nuisance").click()
    expect(page.locator("#annotations")).to_contain_text("Gil marked it nuisance")

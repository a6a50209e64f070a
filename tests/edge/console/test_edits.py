"""Tests that the page neither loses nor duplicates an operator's work."""

import re

import pytest

from edge.core.clock import format_utc_time
from edge.storage.annotations import Annotator
from edge.storage.journal_client import JournalClient
from edge.testing.daemon_process import DaemonProcess
from tests.edge.harness import PERIMETER_SITE_OPTIONS
from tests.helpers import (
    EPOCH_S,
    process_streams,
    read_journal_alarms,
    wait_until,
    write_journal,
    write_site_file,
)

PAST_S = EPOCH_S - 400 * 86_400
ZONES_TOML = "".join(
    f'[[zones]]\nname = "{name}"\nfrom_m = {200 * index}\nto_m = {200 * index + 200}\n'
    for index, name in enumerate("ABC")
)


@pytest.fixture
def console_url(tmp_path, line):
    """The console of a daemon that has past alarms and their history, but no feed."""
    process_streams(tmp_path / "state", "perimeter", [line], 1000, spacing_m=5, start_s=PAST_S)
    site_path = write_site_file(tmp_path, ZONES_TOML, **PERIMETER_SITE_OPTIONS)
    with DaemonProcess(str(site_path), "--console=0") as daemon:
        yield daemon.ready_record["console"]


def test_note_and_label_edits_are_saved_after_a_failure(tmp_path, console_url, open_page, expect):
    page = open_page()
    page.goto(console_url)
    page.click("#alarm-1")
    page.route("**/note", lambda route: route.abort(), times=1)
    page.get_by_label("Note").fill("First line")
    page.click("#close")
    expect(page.locator("#save-status")).to_contain_text("Not saved:")

    page.get_by_role("button", name="Mark true").click()
    expect(page.locator("#save-status")).to_have_text("Marked true")
    page.get_by_label("Note").fill("First line\nSecond line")
    page.fill("#true-label", "Machinery")
    page.click("#close")
    expect(page.locator("#detail")).to_be_hidden()
    alarm = read_journal_alarms(tmp_path / "state")[0]
    assert (alarm["note"], alarm["true_label"]) == ("First line\nSecond line", "machinery")

    page.click("summary")
    page.select_option("[name=only]", "true")
    expect(page.locator("#alarms button")).to_have_count(1)
    page.select_option("[name=only]", "nuisance")
    expect(page.locator("#alarms button")).to_have_count(0)


def test_double_click_lifts_one_zone_and_a_change_keeps_the_suppression(
    tmp_path, console_url, open_page, expect
):
    for zone in "AB":
        Annotator(tmp_path / "state").suppress_zone(zone, minutes=3000, reason=f"Work in {zone}")
    page = open_page()
    page.goto(console_url)
    page.click("nav [data-tab=zones]")
    expect(page.locator("#zones li", has_text="no feed")).to_have_count(3)
    lift_buttons = page.get_by_role("button", name="Lift")
    expect(lift_buttons).to_have_count(2)

    # The second click arrives after the next zone's button has taken the position of the first.
    lift_buttons.first.click()
    expect(lift_buttons).to_have_count(1)
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)

    page.get_by_role("button", name="Change…").click()
    expect(page.get_by_label("Reason")).to_have_value("Work in B")
    page.get_by_role("button", name="Replace it").click()
    expect(page.locator("#suppression")).to_be_hidden()
    settings = JournalClient(tmp_path / "state").read_settings()
    (suppression,) = (value for value in settings.values() if hasattr(value, "duration_s"))
    assert suppression.duration_s == pytest.approx(3000 * 60, abs=90)


def test_view_survives_a_reload_and_a_span_is_stored_once(tmp_path, console_url, open_page, expect):
    page = open_page()
    page.goto(console_url)
    page.click("#alarm-1")
    page.click("#locate")
    page.locator("#waterfall").press("+")
    expect(page).to_have_url(re.compile("first="))
    expected_heading = page.locator("#view").text_content()
    assert "PAUSED" in expected_heading
    for seconds in ("86400", "60"):
        page.select_option("#view-duration", seconds)
    expect(page).not_to_have_url(re.compile("seconds="))
    page.reload()
    expect(page.locator("#view")).to_have_text(expected_heading)

    page.click("#label-span")
    box = page.locator("#waterfall").bounding_box()
    page.mouse.move(box["x"] + 200, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 300, box["y"] + 200, steps=3)
    page.mouse.up()
    page.locator("#span-label form").evaluate("(form) => [1, 2].map(() => form.requestSubmit())")
    expect(page.locator("#span-label p")).to_contain_text("Saved")
    page.keyboard.press("Escape")
    page.click("#list-labels")
    expect(page.locator("#choice li")).to_have_count(1)
    page.get_by_role("button", name="Remove…").click()
    page.get_by_role("button", name="Remove this label").click()
    wait_until(lambda: not JournalClient(tmp_path / "state").read_labelled_spans())


def test_pages_list_each_alarm_once(tmp_path, samples, open_page, expect):
    alarm = process_streams(tmp_path / "model", "tunnel", [samples[:8000]], rate_hz=4000)[0]
    records = [
        alarm
        | {"id": index, "state": "start", "notify": True, "time": format_utc_time(PAST_S + index)}
        for index in range(1, 61)
    ]
    write_journal(tmp_path / "state", *records)
    Annotator(tmp_path / "state").acknowledge_alarms(range(3, 61))
    page = open_page()
    with DaemonProcess(str(write_site_file(tmp_path)), "--console=0") as daemon:
        page.goto(daemon.ready_record["console"])
        expect(page.locator("#alarms button")).to_have_count(52)
        page.click("#older")
        expect(page.locator("#alarms button")).to_have_count(8)

"""Tests the console page in headless Chromium, against a running daemon.

Each test follows an operator's workflow from start to finish, because starting a daemon and a
browser for each step would be slow.
"""

import re

import httpx
import numpy as np
import pytest

from edge.core.clock import parse_time
from edge.simulate.line import Line
from edge.testing.daemon_process import DaemonProcess
from tests.edge.console.page_helpers import (
    find_layout_errors,
    get_alerts,
    has_red_pixel,
    install_instrumentation,
    is_canvas_painted,
    list_marker_alarm_ids,
    wait_for_status_polls,
)
from tests.edge.harness import PERIMETER_SITE_OPTIONS
from tests.helpers import (
    REPOSITORY_ROOT,
    filter_alarm_starts,
    find_free_port,
    pack_frames,
    parse_records,
    process_streams,
    read_journal_alarms,
    run_command,
    send_datagrams,
    wait_until,
    write_site_file,
)

TOKEN = "a-token-of-enough-characters"
# The page must display this zone name and note as text, and must not interpret it as HTML.
HTML_TEXT = "<img src=x onerror=alert(1)>"
ROUTE_TOML = f'[line]\nroute = "{REPOSITORY_ROOT}/deploy/sites/pipeline.geojson"\n'
ZONE_TOML = f'[[zones]]\nname = "{HTML_TEXT}"\nfrom_m = 0\nto_m = 600\nlabels = ["digging"]\n'
VIEWPORT_SIZES = [(360, 700), (667, 375), (768, 1024), (1024, 768), (1280, 800), (3840, 2160)]
PLAY_AUDIO_SCRIPT = """async (audio) => {
  audio.muted = true;
  await audio.play();
  return audio.duration;
}"""


def test_alarm_is_labelled_and_suppressed_and_lost_connection_is_shown(
    tmp_path, open_page, expect, line
):
    # "Factory", like "localtime", is a time zone that Python accepts and a browser does not.
    site_path = write_site_file(
        tmp_path,
        ROUTE_TOML + ZONE_TOML,
        **PERIMETER_SITE_OPTIONS,
        top_level_toml='time_zone = "Factory"',
    )
    page = open_page()
    daemon_options = [str(site_path), f"--console={find_free_port()}"]

    with DaemonProcess(*daemon_options) as daemon:
        page.goto(daemon.ready_record["console"])
        expect(page.locator("#state")).to_contain_text("No feed")
        daemon.send_blocks([line], rate_hz=1000, speed=15)
        alarm_row = page.locator("#alarms button")
        expect(alarm_row).to_contain_text(HTML_TEXT)
        expect(page.locator("#state")).to_contain_text("1 new alarm")
        wait_until(lambda: is_canvas_painted(page, "#waterfall"))
        wait_until(lambda: is_canvas_painted(page, "#map"))

        alarm_row.press("Enter")
        expect(page.locator("#evidence")).to_be_visible()
        for selector in ("#clip-waterfall", "#clip-spectrogram", "#clip-scores"):
            assert is_canvas_painted(page, selector)
        audio_duration_s = page.locator("#sound").evaluate(PLAY_AUDIO_SCRIPT)
        assert audio_duration_s > 2

        page.get_by_role("button", name="Mark nuisance").click()
        expect(page.locator("#acknowledge")).to_have_text("✓ Acknowledged")
        for duration_text, submit_text in (("15 min", "Suppress"), ("7 days", "Replace it")):
            page.click("#suppress-here")
            page.get_by_role("button", name=duration_text).click()
            page.get_by_label("Reason").fill("Roadworks")
            page.get_by_role("button", name=submit_text, exact=True).click()
            expect(page.locator("#state")).to_contain_text("1 zone off")
        expect(page.locator("#suppression")).to_be_hidden()
        # This note is still an unsaved draft when the daemon is killed.
        page.get_by_label("Note").fill(HTML_TEXT)
    expect(page.locator("#lost")).to_contain_text("NO CONNECTION")

    with DaemonProcess(*daemon_options):
        expect(page.locator("#lost")).to_be_hidden()
        page.click("#close")
        expect(alarm_row).to_contain_text("Ended · Nuisance · Note")
        page.click("nav [data-tab=zones]")
        page.get_by_role("button", name="Lift").click()
        expect(page.locator("#zones")).not_to_contain_text("Suppressed")
        expect(page.locator("#zones")).to_contain_text("Not watched: no feed")
        assert page.locator("main img, dialog img").count() == 0
        page.evaluate("setTimeout(() => { throw Error('injected'); })")
        expect(page.locator("#lost")).to_contain_text("THIS PAGE HAS FAILED")

    (alarm,) = read_journal_alarms(tmp_path / "state")
    assert alarm["verdict"] == "nuisance"
    assert alarm["note"] == HTML_TEXT
    result = run_command("edge-daemon", "alarms", site_path, "--changes", "--json")
    second_suppression = parse_records(result.stdout)[1]
    duration_s = parse_time(second_suppression["until"]) - parse_time(second_suppression["time"])
    assert duration_s == pytest.approx(7 * 86_400, abs=200)


def test_list_map_and_waterfall_show_same_alarms_at_every_viewport_size(
    tmp_path, open_page, expect
):
    # The line is 30 copies of a 600 m scene with two events, and has 48 zones of 375 m.
    fibre = Line(120, 5, 250, seed=2)
    events = [
        fibre.event(kind, position_m, 6, 18, 25)
        for kind, position_m in (("hand digging", 150), ("walking", 450))
    ]
    samples = np.tile(fibre.scene(26, events).samples(), 30)
    zones_toml = "".join(
        f'[[zones]]\nname = "S{index}"\nfrom_m = {375 * index}\nto_m = {375 * index + 375}\n'
        for index in range(48)
    )
    site_path = write_site_file(tmp_path, ROUTE_TOML + zones_toml, **PERIMETER_SITE_OPTIONS)
    page = open_page()
    install_instrumentation(page)

    def count_acknowledged_alarms():
        return sum(bool(alarm["acknowledged"]) for alarm in read_journal_alarms(tmp_path / "state"))

    with DaemonProcess(str(site_path), "--console=0") as daemon:
        daemon.send_blocks([samples], rate_hz=250, speed=6, frame_bytes=16_000)
        page.goto(daemon.ready_record["console"])
        expect(page.locator("#faults")).to_contain_text("Not watching", timeout=40_000)
        alarm_ids = [alarm["id"] for alarm in filter_alarm_starts(daemon.records)]
        assert len(alarm_ids) > 50
        expect(page.locator("#alarms button")).to_have_count(len(alarm_ids))

        for width, height in VIEWPORT_SIZES:
            page.set_viewport_size({"width": width, "height": height})
            # The next poll renders the header, whose number of faults depends on the width.
            wait_for_status_polls(page, 1)
            tab_names = ("alarms", "map", "line") if width < 900 else ("alarms",)
            for tab_name in tab_names:
                page.click(f"nav [data-tab={tab_name}]")
                assert find_layout_errors(page) == []
            assert page.locator("#waterfall").bounding_box()["height"] > 200
            assert list_marker_alarm_ids(page, "line") == alarm_ids
            assert list_marker_alarm_ids(page, "map") == alarm_ids
        assert page.locator("#map").bounding_box()["height"] > 400

        # Alarms outside the zoomed view still have markers.
        page.set_viewport_size({"width": 1280, "height": 800})
        for _ in range(5):
            page.locator("#waterfall").press("+")
        expect(page.locator("#view")).to_have_text("8,720 m to 9,275 m")
        assert list_marker_alarm_ids(page, "line") == alarm_ids
        # Only the alarms in view, at 8,850 m and 9,150 m, share the markers between the arrows.
        markers = page.locator("#line-markers button")
        expect(markers.filter(has_text=re.compile("[◀▶]"))).to_have_count(2)
        expect(markers.filter(has_text="+")).to_have_count(0)
        markers.filter(has_text="◀").click()
        expect(page.locator("#choice li").first).to_contain_text("Digging")
        page.keyboard.press("Escape")

        # A double click acknowledges only the rows in view, once they have been visible for 0.7 s.
        expect(page.locator("#acknowledge-all")).to_have_text(re.compile(r"Acknowledge \d in view"))
        page.clock.fast_forward(1000)
        page.dblclick("#acknowledge-all")
        wait_until(count_acknowledged_alarms)
    assert count_acknowledged_alarms() < 10


def test_hidden_tab_alerts_immediately_and_repeats_until_acknowledged(open_page, expect, samples):
    page = open_page()
    install_instrumentation(page, is_hidden=True)

    def list_feed_notification_titles():
        titles = [alert["title"] for alert in get_alerts(page, "notification")]
        return [title for title in titles if "feed" in title]

    with DaemonProcess("--feed=udp://127.0.0.1:0", "--console=0") as daemon:
        page.goto(daemon.ready_record["console"])
        expect(page.locator("#unmute")).to_contain_text("SOUND IS BLOCKED")
        page.mouse.click(5, 5)
        expect(page.locator("#unmute")).to_be_hidden()
        page.evaluate("alertLog.length = 0")

        daemon.send_blocks([samples[:12_000]], rate_hz=4000, speed=4)
        wait_until(lambda: filter_alarm_starts(daemon.records))
        alarm = filter_alarm_starts(daemon.records)[0]
        # The first response can predate the alarm, but the second poll starts after it.
        wait_for_status_polls(page, 2)
        notification_polls = [
            alert["poll"]
            for alert in get_alerts(page, "notification")
            if alert["title"].startswith("Hammer at")
        ]
        assert notification_polls
        assert notification_polls[0] in [alert["poll"] for alert in get_alerts(page, "sound")]

        # The alarm and the fault each cause one sound, so a third sound is a repetition.
        wait_until(lambda: len(get_alerts(page, "sound")) >= 3)
        wait_until(lambda: list_feed_notification_titles()[:1] == ["Silent feed"])

        page.evaluate(
            "(body) => fetch('api/acknowledge', { method: 'POST', body: JSON.stringify(body) })",
            {"ids": [alarm["id"]], "faults": ["silent_feed"]},
        )
        expect(page.locator("#acknowledge-faults")).to_be_disabled()
        expect(page.locator("#state")).not_to_contain_text("new alarm")
        alerts_before = page.evaluate("alertLog")
        # After 31 s, the next poll would repeat both the sound and the notification.
        page.clock.fast_forward(31_000)
        wait_for_status_polls(page, 1)
        assert page.evaluate("alertLog") == alerts_before


def test_concurrent_notes_are_merged_and_sign_out_ends_only_one_session(
    tmp_path, open_page, expect, samples, monkeypatch
):
    monkeypatch.setenv("TOKEN", TOKEN)
    site_path = write_site_file(tmp_path, '[console]\nport = 0\ntoken = { env = "TOKEN" }')
    day_page = open_page()
    night_page = open_page(viewport={"width": 360, "height": 700})

    with DaemonProcess(str(site_path)) as daemon:
        console_url = daemon.ready_record["console"]
        alarms_url = f"{console_url}api/alarms"
        assert httpx.get(alarms_url).status_code == 401
        assert httpx.get(alarms_url, headers={"Authorization": f"Bearer {TOKEN}"}).is_success

        send_datagrams(daemon.url, pack_frames(samples, 200))
        for page, operator in ((day_page, "Day shift"), (night_page, "Night shift")):
            page.goto(console_url)
            page.get_by_label("Your name").fill(operator)
            for token in ("wrong", TOKEN):
                page.get_by_label("Token", exact=True).fill(token)
                page.keyboard.press("Enter")
                expect(page.locator("#login p")).to_contain_text("the token is incorrect")
            page.click("#alarm-1")
            page.get_by_label("Note").fill(f"From {operator}")

        # One note is saved with Ctrl+Enter, and the other with a verdict.
        day_page.keyboard.press("Control+Enter")
        expect(night_page.locator("#other-note")).to_contain_text("From Day shift")
        assert read_journal_alarms(tmp_path / "state")[0]["verdict"] is None
        night_page.get_by_role("button", name="Mark true").click()
        expect(day_page.get_by_label("Note")).to_have_value("From Day shift / From Night shift")
        expect(day_page.locator("#detail-facts")).to_contain_text("marked true by Night shift")
        day_page.get_by_role("button", name="Remove verdict").click()
        expect(night_page.locator("#detail-facts")).not_to_contain_text("marked")
        day_page.click("#close")
        wait_until(lambda: is_canvas_painted(day_page, "#traces"))
        wait_until(lambda: is_canvas_painted(day_page, "#spectrogram"))

        day_cookie = day_page.context.cookies()[0]
        night_cookie = night_page.context.cookies()[0]
        # Signing out reloads the page.
        with day_page.expect_event("load"):
            day_page.click("#sign-out")
        expect(day_page.locator("#login")).to_contain_text("Sign in")
        assert "Hammer" not in day_page.content()
        for cookie, expected_status_code in ((day_cookie, 401), (night_cookie, 200)):
            response = httpx.get(alarms_url, cookies={cookie["name"]: cookie["value"]})
            assert response.status_code == expected_status_code
    assert read_journal_alarms(tmp_path / "state")[0]["acknowledged_by"] == "Night shift"


def test_filters_and_history_use_site_time_zone_instead_of_browser_time_zone(
    tmp_path, open_page, expect, line
):
    # In Auckland, the streams start at 23:30 on 1 January and at 00:30 on 2 January. In Los
    # Angeles, both start on 1 January.
    start_times_s = [parse_time("2026-01-01T10:30Z"), parse_time("2026-01-01T11:30Z")]
    for start_s in start_times_s:
        process_streams(
            tmp_path / "state",
            "perimeter",
            [line[:, :60]],
            rate_hz=1000,
            spacing_m=5,
            start_s=int(start_s),
        )
    site_path = write_site_file(
        tmp_path,
        ZONE_TOML,
        **PERIMETER_SITE_OPTIONS,
        top_level_toml='time_zone = "Pacific/Auckland"',
    )
    page = open_page(timezone_id="America/Los_Angeles")

    with DaemonProcess(str(site_path), "--console=0") as daemon:
        # There is no feed, and the history must be usable without one.
        page.goto(daemon.ready_record["console"])
        page.click("summary")
        for field_label in ("From", "To"):
            page.get_by_label(field_label, exact=True).fill("2026-01-02")
        expect(page.locator("#alarms button")).to_have_count(1)

        # The filter persists across a reload, and also applies to the CSV export.
        page.reload()
        expect(page.locator("#alarms button")).to_have_text([re.compile("2 Jan, 00:30:")])
        expect(page.locator("#out-of-sight")).to_contain_text("1 current alarm not listed")
        csv_url = page.url.split("?")[0] + page.get_attribute("#csv", "href")
        assert "2026-01-02 00:30:" in page.request.get(csv_url).text()

        page.click("#alarms button")
        page.click("#locate")
        expect(page.locator("#view")).to_contain_text("PAUSED at 2 Jan, 00:30")
        page.select_option("#layer", "scores")
        wait_until(lambda: has_red_pixel(page, "#waterfall"))

        # Label a span by dragging across the centre of the waterfall.
        page.click("#label-span")
        box = page.locator("#waterfall").bounding_box()
        page.mouse.move(box["x"] + 0.4 * box["width"], box["y"] + 0.4 * box["height"])
        page.mouse.down()
        page.mouse.move(box["x"] + 0.6 * box["width"], box["y"] + 0.6 * box["height"], steps=3)
        page.mouse.up()
        page.get_by_role("button", name="Save", exact=True).click()
        expect(page.locator("#span-label p")).to_contain_text("no longer holds its samples")
        (span,) = httpx.get(f"{daemon.ready_record['console']}api/spans").json()["spans"]

    assert 0 < span["since_s"] - start_times_s[1] < 30
    assert span["first_channel"] < 30 < span["last_channel"]


def test_permit_is_issued_and_its_activity_is_shown_without_an_alert(
    tmp_path, open_page, expect, line
):
    site_path = write_site_file(tmp_path, ROUTE_TOML, **PERIMETER_SITE_OPTIONS)
    page = open_page()
    with DaemonProcess(str(site_path), "--console=0") as daemon:
        daemon.send_blocks([line[:500]], rate_hz=1000, speed=15)
        page.goto(daemon.ready_record["console"])
        page.click("nav [data-tab=zones]")
        expect(page.locator("#view")).to_contain_text(" m")
        page.click("#new-permit")
        page.get_by_label("From (m)").fill("0")
        page.get_by_label("To (m)").fill("2000")
        page.get_by_label("Digging").check()
        page.get_by_label("Reference").fill(HTML_TEXT)
        page.get_by_role("button", name="Issue permit").click()
        expect(page.locator("#permits")).to_contain_text(HTML_TEXT)

        daemon.send_blocks([line], rate_hz=1000, speed=15)
        page.click("nav [data-tab=alarms]")
        expect(page.locator("#alarms .severity-info")).to_contain_text("Permit")
        expect(page.locator("#alarms .severity-warning")).to_contain_text("△ Walking")
        expect(page.locator("#state")).to_contain_text("△ 1 new alarm")

        page.click("nav [data-tab=zones]")
        page.get_by_role("button", name="Lift").click()
        expect(page.locator("#permits li")).to_have_count(0)

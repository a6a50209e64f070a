"""Tests `edge-calibrate tap-test`, `accept` and `report` end to end, through the command line."""

import re
import time
from contextlib import closing

import numpy as np
import pytest

from edge.core.clock import format_utc_time, parse_time
from edge.simulate.line import Line
from edge.site.site_file import read_site
from edge.storage.annotations import Annotator
from edge.storage.journal import Journal
from edge.storage.journal_file import MonitoredTime
from tests.helpers import (
    assert_one_line_error,
    parse_records,
    run_command,
    write_journal,
    write_site_file,
)

# The zone's name is an HTML tag, to verify that the report escapes it.
ZONE_NAME = "<b>"
ZONE_TOML = f'[[zones]]\nname = "{ZONE_NAME}"\nfrom_m = 0\nto_m = 1000'
# The first trial starts at 12:00 in the site's time zone, which is Europe/London.
FIRST_TRIAL_S = parse_time("2027-07-01T11:00Z")
HALF_DAY_S = 43_200


def test_tap_test_prints_a_distance_map_from_taps_at_known_marks(tmp_path):
    line = Line(200, seed=4)
    tap_events = [
        line.event("hand digging", position_m, start_s=1 + 15 * index, length_s=12, level_db=35)
        for index, position_m in enumerate((100, 500, 900))
    ]
    recording_path = tmp_path / "taps.npy"
    np.save(recording_path, line.scene(55, tap_events).samples())
    # The last two marks are 300 m apart on the route, but 400 m apart on the fibre.
    marks_csv = "Position m;Start s;End s\n0;0;14\n400,0;15;29\n700;30;44\n"
    marks_path = tmp_path / "marks.csv"
    marks_path.write_text(marks_csv)
    arguments = ["tap-test", recording_path, "--marks", marks_path, "--rate=1000", "--spacing=5"]

    result = run_command("edge-calibrate", *arguments)
    marks = read_site(write_site_file(tmp_path, result.stdout)).line.marks
    assert np.array(marks) == pytest.approx(np.array([(20, 0), (100, 400), (180, 700)]), abs=1.5)
    assert result.stdout.count("slack") == 1

    marks_path.write_text(f"{marks_csv}900;47;55\n")
    assert_one_line_error(run_command("edge-calibrate", *arguments), "line 5: no taps")


def test_tap_test_rejects_impulses_from_a_road_bump(tmp_path, real_data):
    marks_path = tmp_path / "marks.csv"
    arguments = ["tap-test", real_data / "street", "--marks", marks_path, "--rate=625"]
    for start_s in (30, 250, 330, 420):
        marks_path.write_text(f"position_m,start_s,end_s\n0,{start_s},{start_s + 30}")
        assert_one_line_error(run_command("edge-calibrate", *arguments), "no taps were detected")


def make_alarm_record(alarm_id, raised_offset_s, label, position_m):
    """Return a 45 s alarm that was raised `raised_offset_s` after the first trial started."""
    return {
        "type": "alarm",
        "id": alarm_id,
        "state": "start",
        "label": label,
        "zone": ZONE_NAME,
        "notify": True,
        "time": format_utc_time(FIRST_TRIAL_S + raised_offset_s - 9),
        "raised": format_utc_time(FIRST_TRIAL_S + raised_offset_s),
        "channel": 0,
        "score": 1,
        "position_m": position_m,
        "start_s": 0,
        "end_s": 45,
    }


def make_monitored_time(zone, since_s, duration_s):
    """Return a span during the whole of which `zone` was armed and monitored."""
    return MonitoredTime(
        zone=zone,
        since_s=since_s,
        until_s=since_s + duration_s,
        armed_s=duration_s,
        watched_s=duration_s,
        mean_watched_s=duration_s,
    )


def test_accept_scores_trials_against_the_journal(tmp_path):
    site_file = write_site_file(
        tmp_path,
        tables_toml=ZONE_TOML,
        feed="spacing_m = 5\nchannels = 400",
        models='"perimeter"',
        top_level_toml='time_zone = "Europe/London"',
    )
    # The four trials are 10 minutes and 400 m apart. The first and third are detected, the second
    # raises an alarm with the wrong label, and the last alarm is a nuisance.
    trial_rows = "".join(f"2027-07-01 12:{i}0:00,Digging,{100 + 400 * i}\n" for i in range(4))
    trials_path = tmp_path / "trials.csv"
    trials_path.write_text(f"time,label,position_m\n{trial_rows}")
    state_directory = tmp_path / "state"
    write_journal(
        state_directory,
        make_alarm_record(0, raised_offset_s=7, label="digging", position_m=110),
        make_alarm_record(1, raised_offset_s=606, label="walking", position_m=500),
        make_alarm_record(2, raised_offset_s=1209, label="digging", position_m=900),
        make_alarm_record(3, raised_offset_s=4000, label="digging", position_m=5),
    )
    # The zone's kilometre is monitored for 12 hours. The other kilometre is monitored for a day, of
    # which half is before the trials.
    zone_time = make_monitored_time(ZONE_NAME, since_s=FIRST_TRIAL_S, duration_s=HALF_DAY_S)
    no_zone_time = make_monitored_time(
        "", since_s=FIRST_TRIAL_S - HALF_DAY_S, duration_s=2 * HALF_DAY_S
    )
    with closing(Journal(state_directory, output_names=[], wall_s=0)) as journal:
        journal.add_monitored_times([zone_time])
        journal.add_monitored_times([no_zone_time])

    def run_accept(*criteria_options):
        options = ["--trials=trials.csv", "--until=2027-07-08", "--json", *criteria_options]
        return run_command("edge-calibrate", "accept", site_file, *options, cwd=tmp_path)

    (record,) = parse_records(run_accept().stdout)
    assert record["detection_probability"] == 0.5
    assert record["interval"] == pytest.approx([0.15, 0.85], abs=0.001)
    # The nuisance alarm lasts 45 s, so it counts twice.
    assert record["nuisance_alarms"] == 2
    assert record["per_day"] == pytest.approx(2)
    assert record["watched_s"] == pytest.approx(HALF_DAY_S)
    assert record["position_error_m"][0] == 5
    assert record["delay_s"][0] == 8
    assert [zone["zone"] for zone in record["zones"]] == [ZONE_NAME, None]
    assert [zone["trials"] for zone in record["zones"]] == [3, 1]
    assert [zone["per_day"] for zone in record["zones"]] == [pytest.approx(4), 0]

    report_html = (tmp_path / "acceptance.html").read_text()
    assert report_html.count("MISSED") == 2
    assert ZONE_NAME not in report_html
    assert record["model_ids"][0] in report_html
    assert "lists 1 alarm(s), which count as 2" in report_html
    assert "none were given" in report_html
    assert "2027-07-08" not in report_html

    assert run_accept("--min-detection=50", "--max-per-day=7", "--max-delay=10").returncode == 0
    assert "at least 50% of the trials" in (tmp_path / "acceptance.html").read_text()
    failed_result = run_accept("--min-detection=51", "--max-per-day=6")
    assert failed_result.returncode == 1
    assert len(parse_records(failed_result.stdout)[0]["failures"]) == 2
    assert "off the line" not in failed_result.stderr

    trials_path.write_text("time,label,position_m\n2027-07-01,digging,2100")
    assert "off the line" in run_accept().stderr

    invalid_rows = (("diging,9,30", "unknown label 'diging'"), ("digging,9,-5", "duration_s"))
    for row, expected_text in invalid_rows:
        trials_path.write_text(f"time,label,position_m,duration_s\n2027-07-01,{row}")
        assert_one_line_error(run_accept(), expected_text)


def test_report_gives_a_period_in_the_sites_time_zone(tmp_path, monkeypatch):
    site_file = write_site_file(tmp_path, ZONE_TOML, top_level_toml='time_zone = "Europe/London"')
    # In London, the period starts at 23:00 UTC, so only the first alarm precedes it.
    start_s = parse_time("2026-06-30T23:00Z")

    def format_offset(offset_s):
        return format_utc_time(start_s + offset_s)

    alarms = [
        make_alarm_record(index, 0, "digging", position_m=5)
        | {"zone": ZONE_NAME, "time": format_offset(offset_s), "raised": format_offset(offset_s)}
        for index, offset_s in enumerate((-60, 60, 600))
    ]
    fault = {"type": "fault", "kind": "fibre_cut", "message": "cut"}
    permit = {"type": "suppression", "state": "start", "zone": ZONE_NAME, "source": "operator"}
    state_directory = tmp_path / "state"
    write_journal(
        state_directory,
        *alarms,
        fault | {"state": "open", "time": format_offset(3600)},
        fault | {"state": "clear", "time": format_offset(4200)},
        permit | {"reason": "P114", "time": format_offset(0), "until": format_offset(7200)},
    )
    with closing(Journal(state_directory, output_names=[], wall_s=0)) as journal:
        journal.add_monitored_times([make_monitored_time(ZONE_NAME, start_s, HALF_DAY_S)])
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: start_s + 105)
        Annotator(state_directory, "Ada").set_verdicts({2: "true"})

    options = ["--since=2026-07-01", "--until=2026-07-02"]
    assert not run_command("edge-calibrate", "report", site_file, *options, cwd=tmp_path).stderr
    report_html = (tmp_path / "report.html").read_text()
    assert ZONE_NAME not in report_html
    cells_text = " ".join(re.findall(r"<td[^>]*>([^<]*)", report_html))
    for expected_row in (
        "&lt;b&gt; digging 2 1 0 1 0",
        "critical 2 1 45 s 45 s 45 s",
        "12.0 h 12.0 h 100.00% 50.00%",
        "2026-07-01 01:00:00 10 min fibre_cut critical",
        "2026-07-01 00:00:00 2026-07-01 02:00:00 P114",
    ):
        assert expected_row in cells_text

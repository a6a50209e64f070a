"""Tests the operator's main workflow in Firefox.

Playwright needs its own build of Firefox, so this test controls Debian's through Marionette.
"""

import shutil

import pytest

from edge.testing.daemon_process import DaemonProcess
from tests.edge.console.page_helpers import DISTINCT_BYTE_COUNT_SCRIPT, LAYOUT_CHECK_SCRIPT
from tests.edge.harness import PERIMETER_SITE_OPTIONS
from tests.helpers import (
    REPOSITORY_ROOT,
    find_free_port,
    read_journal_alarms,
    wait_until,
    write_site_file,
)

TOKEN = "a-token-of-enough-characters"
TABLES_TOML = f"""
[line]
route = "{REPOSITORY_ROOT}/deploy/sites/pipeline.geojson"
[[zones]]
name = "Depot"
from_m = 0
to_m = 600
[console]
port = 0
token = {{ file = "token" }}
"""


class FirefoxPage:
    """The page of a Marionette `client`. Each action waits until its element is visible."""

    def __init__(self, client):
        self.client = client

    def evaluate(self, selector, function_source):
        script = (
            f"const e = document.querySelector(arguments[0]); return e && ({function_source})(e)"
        )
        return self.client.execute_script(script, [selector], sandbox=None)

    def wait_for(self, selector, function_source):
        wait_until(lambda: self.evaluate(selector, function_source))

    def wait_for_text(self, selector, text):
        wait_until(lambda: text in (self.evaluate(selector, "(e) => e.innerText") or ""))

    def find_element(self, selector):
        self.wait_for(selector, "(e) => e.checkVisibility()")
        return self.client.find_element("css selector", selector)


@pytest.fixture
def page(tmp_path):
    marionette = pytest.importorskip("marionette_driver.marionette")
    if not shutil.which("firefox-esr"):
        pytest.skip("needs Debian's firefox-esr")
    client = marionette.Marionette(
        bin=shutil.which("firefox-esr"),
        port=find_free_port(),
        headless=True,
        workspace=str(tmp_path),
        gecko_log=str(tmp_path / "gecko.log"),
    )
    client.start_session()
    yield FirefoxPage(client)
    client.cleanup()


def test_alarm_is_reviewed_and_its_zone_is_suppressed(tmp_path, page, line):
    (tmp_path / "token").write_text(TOKEN)
    site_path = write_site_file(tmp_path, TABLES_TOML, **PERIMETER_SITE_OPTIONS)
    with DaemonProcess(str(site_path)) as daemon:
        page.client.set_window_rect(width=1280, height=900)
        page.client.navigate(daemon.ready_record["console"])
        page.find_element("#login [name=token]").send_keys(TOKEN)
        page.find_element("#login .primary").click()
        daemon.send_blocks([line], rate_hz=1000, speed=15)
        page.wait_for_text("#alarms", "Digging")
        for selector in ("#waterfall", "#map"):
            page.wait_for(selector, f"(e) => ({DISTINCT_BYTE_COUNT_SCRIPT})(e) > 20")
        page.wait_for("body", f"() => ({LAYOUT_CHECK_SCRIPT})()?.errors.length === 0")

        page.find_element("#alarm-1").click()
        page.wait_for("#clip-spectrogram", f"(e) => ({DISTINCT_BYTE_COUNT_SCRIPT})(e) > 20")
        page.wait_for("#sound", "(audio) => audio.seekable.length && audio.seekable.end(0) > 2")
        page.find_element("#note-text").send_keys("A spade")
        page.find_element("#verdict [value=true]").click()
        page.wait_for_text("#annotations", "marked it true")
        page.find_element("#suppress-here").click()
        page.find_element("#suppression [name=reason]").send_keys("Roadworks")
        page.find_element("#suppression .primary").click()
        page.wait_for_text("#state", "1 zone off")

        page.find_element("#locate").click()
        page.find_element("#waterfall").send_keys("+")
        page.wait_for("body", "() => location.hash.includes('first=')")
        expected_range = page.evaluate("#view", "(e) => e.innerText").partition(" ·")[0]
        page.client.refresh()
        page.wait_for_text("#view", expected_range)
        assert page.evaluate("#lost", "(e) => e.hidden")
    page.wait_for_text("#lost", "NO CONNECTION")

    alarm = read_journal_alarms(tmp_path / "state")[0]
    assert (alarm["verdict"], alarm["note"]) == ("true", "A spade")

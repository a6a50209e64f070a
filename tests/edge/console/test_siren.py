"""Tests that the page keeps sounding, whatever happens to its session, requests or panels."""

import re

import pytest

from edge.testing.daemon_process import DaemonProcess
from tests.edge.console.page_helpers import get_alerts, install_instrumentation
from tests.helpers import find_free_port, process_streams, wait_until, write_site_file

TOKEN = "a-token-of-enough-characters"
IS_ON_TOP_SCRIPT = """(element) => {
  const { x, y, width, height } = element.getBoundingClientRect();
  return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
}"""


def write_console_site(directory, token=TOKEN):
    directory.mkdir(exist_ok=True)
    (directory / "token").write_text(token)
    console_toml = f'[console]\nport = {find_free_port()}\ntoken = {{ file = "token" }}'
    return str(write_site_file(directory, console_toml))


def sign_in(page, daemon):
    page.goto(daemon.ready_record["console"])
    page.get_by_label("Token", exact=True).fill(TOKEN)
    page.get_by_role("button", name="Continue").click()
    page.locator("#sign-out").wait_for()


def wait_for_notification(page, title_start):
    """Advance the page's clock until it repeats a sound and a notification with `title_start`."""
    page.evaluate("alertLog.length = 0")

    def has_alerted():
        page.clock.fast_forward(31_000)
        titles = [alert["title"] for alert in get_alerts(page, "notification")]
        return get_alerts(page, "sound") and any(title.startswith(title_start) for title in titles)

    wait_until(has_alerted)


@pytest.fixture
def page(open_page):
    page = open_page(viewport={"width": 360, "height": 700})
    install_instrumentation(page, is_hidden=True)
    page.on("dialog", lambda _: pytest.fail("a blocking dialog would stop the siren"))
    return page


def test_siren_survives_failed_requests_a_bad_filter_and_a_broken_panel(
    tmp_path, page, expect, samples
):
    process_streams(tmp_path / "state", "tunnel", [samples[:8000]], rate_hz=4000)
    with DaemonProcess(write_console_site(tmp_path)) as daemon:
        sign_in(page, daemon)
        page.route("**/api/acknowledge", lambda route: route.abort())
        page.click("#alarm-1")
        page.click("#acknowledge")
        expect(page.locator("#save-status")).to_contain_text("Not saved")
        page.click("#close")
        page.click("#acknowledge-faults")
        expect(page.locator("#action-error")).to_contain_text("Not acknowledged")
        wait_for_notification(page, "Hammer")

        page.click("summary")
        page.get_by_label("From", exact=True).fill("0027-01-08")
        expect(page.locator("#list-notice")).to_contain_text("needs a full year")
        page.route(re.compile("only=past"), lambda route: route.abort())
        page.click("#clear-filters")
        expect(page.locator("#list-notice")).to_contain_text("did not load")
        expect(page.locator("#alarm-1")).to_be_visible()
        expect(page.locator("#lost")).to_be_hidden()

        page.click("#alarm-1")
        page.evaluate(
            "() => { Element.prototype.checkVisibility = () => { throw Error('injected') } }"
        )
        page.locator("#lost", has_text="THIS PAGE HAS FAILED").wait_for(state="attached")
        assert page.locator("#lost").evaluate(IS_ON_TOP_SCRIPT)
        page.locator("#silence-alerts").dispatch_event("click")
        wait_for_notification(page, "Hammer")


def test_unexpected_sign_out_sounds_until_it_is_silenced(tmp_path, page, expect):
    site_path = write_console_site(tmp_path)
    with DaemonProcess(site_path) as daemon:
        sign_in(page, daemon)
    (tmp_path / "token").write_text(f"another-{TOKEN}")
    with DaemonProcess(site_path):
        expect(page.locator("#login")).to_contain_text("SIGNED OUT")
        page.evaluate("alertLog.length = 0")
        page.clock.fast_forward(4000)
        wait_until(lambda: get_alerts(page, "sound"))
        page.click("#silence-alerts")
        page.evaluate("alertLog.length = 0")
        page.clock.fast_forward(31_000)
        page.wait_for_timeout(600)
        assert page.evaluate("alertLog") == []


def test_consoles_keep_separate_sessions_and_sign_out_outlasts_an_outage(
    tmp_path, open_page, expect
):
    first_page = open_page()
    second_page = first_page.context.new_page()
    first_site_path = write_console_site(tmp_path / "first")
    with DaemonProcess(write_console_site(tmp_path / "second")) as second_daemon:
        with DaemonProcess(first_site_path) as first_daemon:
            sign_in(first_page, first_daemon)
            sign_in(second_page, second_daemon)
            assert first_page.evaluate("async () => (await fetch('api/session')).ok")
        first_page.click("#sign-out")
        expect(first_page.locator("#login")).to_be_visible()

        with DaemonProcess(first_site_path):
            wait_until(lambda: len(first_page.context.cookies()) == 1)
            expect(first_page.locator("#login")).to_be_visible()
            expect(first_page.locator("#lost")).to_be_hidden()
        assert second_page.evaluate("async () => (await fetch('api/session')).ok")

"""Tests one board's console with another board's site, through a real broker."""

from edge.testing.daemon_process import DaemonProcess
from tests.edge.console.page_helpers import get_alerts, install_instrumentation
from tests.edge.outputs.receivers import SECRET, MosquittoBroker
from tests.helpers import pack_frames, run_command, send_datagrams, wait_until, write_site_file

NORTH_URL = "http://127.0.0.1:1/north"


def test_console_shows_and_sounds_another_sites_alarms_and_its_loss(
    tmp_path, monkeypatch, open_page, expect, samples
):
    monkeypatch.setenv("PASSWORD", SECRET)
    page = open_page()
    install_instrumentation(page, is_hidden=True)

    with MosquittoBroker(tmp_path) as broker:

        def write_board_site(name, mqtt_toml="", console_toml=""):
            (tmp_path / name).mkdir()
            tables_toml = broker.format_mqtt_table().replace('"cert"', '"../cert"')
            tables_toml += f"{mqtt_toml}\n[console]\nport = 0\n{console_toml}"
            name_toml = f'name = "{name}"'
            return str(write_site_file(tmp_path / name, tables_toml, top_level_toml=name_toml))

        north_path = write_board_site("North line", console_toml=f'url = "{NORTH_URL}"')
        south_path = write_board_site("South", mqtt_toml='other_sites = ["North line"]')
        with DaemonProcess(south_path) as south_daemon:
            with DaemonProcess(north_path) as north_daemon:
                page.goto(south_daemon.ready_record["console"])
                link = page.get_by_role("link", name="North line")
                expect(link).to_have_attribute("href", NORTH_URL)
                send_datagrams(north_daemon.url, pack_frames(samples[:8000], 200))
                row = page.locator("#alarms button", has_text="Hammer")
                expect(row).to_contain_text("North line")
                wait_until(lambda: "North line: Hammer" in str(get_alerts(page, "notification")))

                run_command("edge-daemon", "alarms", north_path, "--ack", "1")
                expect(page.locator("#alarms .unacknowledged", has_text="Hammer")).to_have_count(0)
            expect(page.locator("#alarms")).to_contain_text("It is offline")
            expect(page.locator("#fault-box")).to_be_visible()
            wait_until(lambda: "site_offline" in str(south_daemon.records))

            broker.stop()
            expect(page.locator("#alarms")).to_contain_text("no connection to the MQTT broker")

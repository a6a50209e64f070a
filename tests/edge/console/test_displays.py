"""Tests that the plots and the evidence show the right zone, channel and state."""

import httpx
import numpy as np

from edge.console import evidence
from edge.recordings.clip import Clip, read_clip, write_clip
from edge.simulate.line import Line
from edge.storage.annotations import Annotator
from edge.testing.daemon_process import DaemonProcess
from tests.edge.harness import PERIMETER_SITE_OPTIONS
from tests.helpers import (
    REPOSITORY_ROOT,
    filter_alarm_starts,
    find_free_port,
    pack_frames,
    process_streams,
    send_datagrams,
    wait_until,
    write_site_file,
)

# This records, by canvas id, the texts and the image sizes of each canvas's latest drawing.
CANVAS_LOG_SCRIPT = """
window.drawings = {};
const prototype = CanvasRenderingContext2D.prototype;
const { fillText, drawImage, scale } = prototype;
prototype.scale = function (x, y) {
  if (y > 0) drawings[this.canvas.id] = { texts: {}, imageScales: [] };
  scale.call(this, x, y);
};
prototype.fillText = function (text, x, y) {
  const { a: pixelsPerUnit } = this.getTransform();
  drawings[this.canvas.id].texts[text] = [x * pixelsPerUnit, y * pixelsPerUnit];
  fillText.call(this, text, x, y);
};
prototype.drawImage = function (image, x, y, width, height) {
  const { a: scaleX, d: scaleY } = this.getTransform();
  const scales = [(width * scaleX) / image.width, (-height * scaleY) / image.height];
  if (scaleY < 0) drawings[this.canvas.id].imageScales.push(...scales);
  drawImage.call(this, image, x, y, width, height);
};
"""


def get_drawn_texts(page, canvas_id):
    """Return the position in pixels of each text on the canvas."""
    return page.evaluate("(id) => drawings[id]?.texts ?? {}", canvas_id)


def test_zone_names_pixels_tags_and_map_keys_on_a_long_line(tmp_path, open_page, expect):
    fibre = Line(120, 5, 250, seed=2)
    quiet_samples = fibre.scene(26, []).samples()
    attack_samples = fibre.scene(26, [fibre.event("hand digging", 150, 6, 18, 25)]).samples()
    samples = np.hstack([quiet_samples] * 7 + [attack_samples] + [quiet_samples] * 12)
    tables_toml = f'[line]\nroute = "{REPOSITORY_ROOT}/deploy/sites/pipeline.geojson"\n'
    for index in range(48):
        tables_toml += f'[[zones]]\nname = "Sector {index}"\n'
        tables_toml += f"from_m = {250 * index}\nto_m = {250 * index + 250}\n"
    site_path = write_site_file(tmp_path, tables_toml, **PERIMETER_SITE_OPTIONS)
    page = open_page(viewport={"width": 1280, "height": 800})
    page.add_init_script(CANVAS_LOG_SCRIPT)

    def list_zone_names(canvas_id):
        return [text for text in get_drawn_texts(page, canvas_id) if text.startswith("Sector")]

    with DaemonProcess(str(site_path), "--console=0") as daemon:
        daemon.send_blocks([samples], rate_hz=250, speed=12, frame_bytes=16_000)
        page.goto(daemon.ready_record["console"])
        # The digging is at 4,350 m.
        wait_until(lambda: list_zone_names("waterfall") == list_zone_names("map") == ["Sector 17"])
        assert not any(text.endswith(" km") for text in get_drawn_texts(page, "waterfall"))
        expect(page.locator("#health")).not_to_contain_text("gate")
        wait_until(lambda: page.evaluate("drawings.waterfall.imageScales"))
        assert min(page.evaluate("drawings.waterfall.imageScales")) >= 0.999

        for key in ("+", "+", "+", "+", "ArrowRight", "ArrowRight"):
            page.locator("#map").press(key)
        expect(page.locator("#map-markers button")).to_have_text("◀ 1")
        page.locator("#map").press("0")
        expect(page.locator("#map-markers button")).to_contain_text("digging #1")

        # A new stream ends the alarm, which is no longer current once it is acknowledged.
        daemon.send_blocks([samples[:500]], rate_hz=250, speed=12, frame_bytes=16_000)
        Annotator(tmp_path / "state").acknowledge_alarms([1])
        expect(page.locator("#line-markers button")).to_have_count(0)
        page.select_option("#view-duration", "300")
        wait_until(lambda: "#1 digging" in get_drawn_texts(page, "waterfall"))
        x, y = get_drawn_texts(page, "waterfall")["#1 digging"]
        page.click("#waterfall", position={"x": x + 10, "y": y})
        expect(page.locator("#detail-title")).to_contain_text("Sector 17")


def test_sensor_panel_and_fault_list_follow_the_daemon(tmp_path, open_page, expect, samples):
    sensors_toml = "".join(f'[[sensors]]\nname = "Ring {n}"\nchannel = {n}\n' for n in range(4))
    options = [str(write_site_file(tmp_path, sensors_toml)), f"--console={find_free_port()}"]
    page = open_page()
    page.add_init_script(CANVAS_LOG_SCRIPT)

    with DaemonProcess(*options) as daemon:
        page.goto(daemon.ready_record["console"])
        page.click("#all-faults")
        expect(page.locator("#choice")).to_contain_text("Silent feed")
        send_datagrams(daemon.url, pack_frames(samples, 200))
        expect(page.locator("#choice")).not_to_contain_text("Silent feed")
        page.keyboard.press("Escape")

        wait_until(lambda: len(filter_alarm_starts(daemon.records)) == 3)
        sensor_name = filter_alarm_starts(daemon.records)[-1]["sensor"]
        wait_until(lambda: sensor_name in get_drawn_texts(page, "spectrogram"))
        page.click("#alarm-3")
        expect(page.locator("#spectrogram-caption")).to_have_text(f"Spectrogram at {sensor_name}")
        assert sensor_name in get_drawn_texts(page, "clip-waterfall")

    with DaemonProcess(*options):
        wait_until(lambda: list(get_drawn_texts(page, "traces")) == ["◆ No feed"])


def test_open_evidence_grows_with_its_clip_and_its_sound_can_be_sought(
    tmp_path, open_page, expect, samples
):
    process_streams(tmp_path / "state", "tunnel", [samples[:32_000]], rate_hz=4000)
    clip_path = tmp_path / "state/evidence/alarm-1.npz"
    complete_bytes = clip_path.read_bytes()
    clip = read_clip(clip_path)
    write_clip(Clip(clip.samples[:4000], clip.rate_hz), clip_path)
    page = open_page()
    sound = page.locator("#sound")

    with DaemonProcess(str(write_site_file(tmp_path)), "--console=0") as daemon:
        page.goto(daemon.ready_record["console"])
        page.click("#alarm-1")
        wait_until(lambda: sound.evaluate("(audio) => audio.duration < 2.1"))
        clip_path.write_bytes(complete_bytes)
        wait_until(lambda: sound.evaluate("(audio) => audio.duration > 4"))
        sound.evaluate("(audio) => { audio.currentTime = 3 }")
        wait_until(lambda: sound.evaluate("(audio) => !audio.seeking && audio.currentTime === 3"))

        sound_url = f"{daemon.ready_record['console']}api/alarms/1/sound.wav"
        assert httpx.get(sound_url, headers={"Range": "bytes=8-11"}).content == b"WAVE"
        assert httpx.get(sound_url, headers={"Range": "bytes=99999999-"}).status_code == 416


def test_evidence_uses_the_clips_channel_after_the_alarm_has_moved():
    samples = np.random.default_rng(0).normal(size=(4000, 40)).astype("f4")
    samples[2000:2200, 5] *= 20
    clip = Clip(samples, 1000, spacing_m=10, first_channel=100, channel_step=2, alarm_channel=110)
    alarm = {"channel": 170, "start_s": 2, "end_s": 90}
    view = evidence.build_evidence_view(clip, alarm, model=None, site_context=None)
    assert view["channel"] == 110
    maxima = view["trace"][0]
    assert max(maxima[100:110]) > 5 * max(maxima[:100])

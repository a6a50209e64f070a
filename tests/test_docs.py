"""The tutorials' commands run as written, and every link between the pages resolves."""

import json
import os
import re
import signal
import subprocess
from contextlib import suppress

import pytest

from edge import load_model
from tests.helpers import (
    BIN_DIRECTORY,
    REPOSITORY_ROOT,
    filter_alarm_starts,
    find_free_port,
    parse_records,
    read_journal_alarms,
)

DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
PAGE_PATHS = sorted([*REPOSITORY_ROOT.glob("*.md"), *DOCS_DIRECTORY.glob("*.md")])
CODE_BLOCK = re.compile(r"^```(?P<language>\w*)\n(?P<code>.*?)^```", re.MULTILINE | re.DOTALL)
SCRIPT_TIMEOUT_S = 300


def read_shell_commands(page_name):
    """Return the page's `sh` code blocks as one script."""
    blocks = CODE_BLOCK.finditer((DOCS_DIRECTORY / page_name).read_text())
    return "".join(block["code"] for block in blocks if block["language"] == "sh")


def run_script(script, directory):
    """Run `script` until a command fails, stop its background jobs, and return its output."""
    output_path = directory / "output.txt"
    environment = os.environ | {"PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"}
    with output_path.open("w") as output_file:
        shell = subprocess.Popen(
            ["bash", "-e", "-c", script],
            cwd=directory,
            env=environment,
            stdout=output_file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        exit_status = shell.wait(SCRIPT_TIMEOUT_S)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    output = output_path.read_text()
    assert exit_status == 0, output
    return output


def read_prose(page_path):
    return CODE_BLOCK.sub("", page_path.read_text())


def list_anchors(page_path):
    """Return the anchors that GitHub generates for the page's headings."""
    headings = re.findall(r"^#+ (.*)", read_prose(page_path), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_integrator_tutorial_delivers_a_located_alarm_to_the_webhook(tmp_path):
    script = read_shell_commands("tutorial-integrator.md")
    for documented_port in ("5005", "9000"):
        script = script.replace(documented_port, str(find_free_port()))
    output = run_script(script, tmp_path)

    assert re.search(r"ALARM #1 digging on channel (29|30|31) ", output)
    (alarm,) = filter_alarm_starts(parse_records((tmp_path / "received.jsonl").read_text()))
    assert (alarm["label"], alarm["position_m"], alarm["zone"]) == ("digging", 150, "North fence")
    assert alarm["notify"]
    (journalled_alarm,) = read_journal_alarms(tmp_path / "state")
    assert journalled_alarm["verdict"] == "true"


def test_researcher_tutorial_trains_evaluates_and_benchmarks_a_bundle(tmp_path):
    run_script(read_shell_commands("tutorial-researcher.md"), tmp_path)

    manifest = load_model(tmp_path / "classifier.dasedge").manifest
    assert set(manifest.labels) == {"breaker", "walking"}
    assert manifest.quality["test_accuracy"] > 0.6  # Chance is one third.
    for suffix in ("html", "onnx", "tflite"):
        assert (tmp_path / f"classifier.{suffix}").exists()
    records = json.loads((tmp_path / "benchmark/results.json").read_text())
    values = {record["what"]: record["value"] for record in records if record["type"] == "row"}
    assert values["Parameters"] == pytest.approx(50_000, rel=0.05)


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: path.name)
def test_relative_links_resolve(page_path):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page_path)):
        relative_path, _, anchor = link.partition("#")
        target_path = page_path.parent / relative_path if relative_path else page_path
        assert target_path.exists(), link
        if anchor:
            assert anchor in list_anchors(target_path), link

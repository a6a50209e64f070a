"""Tests that each board's wheels can be built, and that Bookworm's detect correctly under QEMU.

These tests download packages, so they run only with `make test-arm`.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from deploy.wheels import TARGET_SYSTEMS, build_platform_options, build_wheels
from edge import load_model
from edge.simulate.scenes import SCENE_FACTORIES
from edge.testing.daemon_process import DaemonProcess
from tests.helpers import detect_alarms, filter_by_type

DEBIAN_PACKAGES = ["python3.11-minimal", "libpython3.11-stdlib", "libstdc++6"]
# LiteRT crashes unless /proc/cpuinfo describes an Arm processor.
CPUINFO = """processor\t: 0
Features\t: fp asimd evtstrm crc32 cpuid
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd08
CPU revision\t: 3
"""


def run_checked(command):
    """Run `command`, discard its standard output, and raise an exception if it fails."""
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def find_qemu(processor):
    qemu_path = shutil.which(f"qemu-{processor}-static")
    assert qemu_path, f"qemu-{processor}-static is not on PATH: install Debian's qemu-user-static"
    return qemu_path


def download_arm_packages(apt_directory, architecture, package_names):
    """Download Debian's `package_names` for `architecture` with dependencies, and list the files.

    apt keeps all of its state in `apt_directory`, so it needs no root access, and does not modify
    the system.
    """
    for subdirectory in ("lists/partial", "archives/partial"):
        (apt_directory / subdirectory).mkdir(parents=True)
    (apt_directory / "status").touch()

    apt_settings = {
        "Dir::State": apt_directory,
        "Dir::State::status": apt_directory / "status",
        "Dir::Cache": apt_directory,
        "Dir::Cache::archives": apt_directory / "archives",
        "APT::Architecture": architecture,
        "APT::Architectures": architecture,
        "Debug::NoLocking": 1,
        "APT::Sandbox::User": "root",
    }
    apt_command = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in apt_settings.items())]
    run_checked([*apt_command, "update"])
    run_checked(
        [*apt_command, "install", "--download-only", "--no-install-recommends", *package_names]
    )
    return list(apt_directory.glob("archives/*.deb"))


# The `arm_python` fixture builds the wheels for Bookworm.
@pytest.mark.parametrize("system", sorted(TARGET_SYSTEMS.keys() - {"bookworm"}))
def test_all_dependencies_have_wheels_for_target_system(system, tmp_path):
    build_wheels(system, tmp_path, ["field"])
    assert any(tmp_path.glob("ai_edge_litert*aarch64.whl"))


@pytest.fixture(scope="module")
def arm_python(tmp_path_factory):
    """The command that runs Bookworm's arm64 Python under QEMU, with dasedge installed."""
    qemu_path = find_qemu("aarch64")
    work_directory = tmp_path_factory.mktemp("arm")
    sysroot = work_directory / "root"
    (sysroot / "proc").mkdir(parents=True)
    for package_path in download_arm_packages(work_directory, "arm64", DEBIAN_PACKAGES):
        run_checked(["dpkg-deb", "--extract", package_path, sysroot])
    (sysroot / "proc/cpuinfo").write_text(CPUINFO)

    wheel_directory = work_directory / "wheels"
    build_wheels("bookworm", wheel_directory, [])
    pip_options = [
        "--quiet",
        "--no-index",
        "--no-compile",
        f"--find-links={wheel_directory}",
        f"--target={sysroot}/usr/lib/python3/dist-packages",
        *build_platform_options("bookworm"),
    ]
    run_checked([sys.executable, "-m", "pip", "install", *pip_options, "dasedge"])
    return [qemu_path, "-cpu", "cortex-a72", "-L", sysroot, sysroot / "usr/bin/python3.11", "-I"]


@pytest.fixture(scope="module")
def arm32_python(tmp_path_factory):
    """The command that runs Bookworm's armhf Python under QEMU, with Debian's numpy."""
    work_directory = tmp_path_factory.mktemp("arm32")
    sysroot = work_directory / "root"
    for package_path in download_arm_packages(work_directory, "armhf", ["python3-numpy"]):
        run_checked(["dpkg-deb", "--extract", package_path, sysroot])
    # The packages' installation scripts would link these two libraries into the search path.
    library_directory = sysroot / "usr/lib/arm-linux-gnueabihf"
    search_path = f"LD_LIBRARY_PATH={library_directory / 'blas'}:{library_directory / 'lapack'}"
    python_path = sysroot / "usr/bin/python3.11"
    return [find_qemu("arm"), "-L", sysroot, "-E", search_path, python_path, "-I", "-B"]


@pytest.mark.parametrize(
    ("fixture_name", "pointer_bits"), [("arm_python", 64), ("arm32_python", 32)]
)
def test_kernel_writes_payloads_to_their_rows(request, fixture_name, pointer_bits):
    command = [*request.getfixturevalue(fixture_name), Path(__file__).with_name("receive_burst.py")]
    assert json.loads(subprocess.check_output(command)) == {
        "pointer_bits": pointer_bits,
        "are_rows_equal": True,
        "are_restored_packets_equal": True,
        "last_sender": "127.0.0.1",
    }


@pytest.mark.parametrize(
    ("model_name", "channel_count", "duration_s"),
    [("tunnel", 4, 12), ("events", 48, 13), ("perimeter", 50, 20)],
)
def test_arm_daemon_raises_same_alarms_as_host(arm_python, model_name, channel_count, duration_s):
    probe_script = "import edge, platform; print(platform.machine(), edge.__file__)"
    probe_output = subprocess.check_output([*arm_python, "-c", probe_script], text=True)
    architecture, package_path = probe_output.split()
    assert architecture == "aarch64"
    assert "dist-packages" in package_path

    scene = SCENE_FACTORIES[model_name](seed=3, duration_s=duration_s, channels=channel_count)
    samples = scene.samples()
    spacing_m = scene.spacing_m or 1
    options = ["--feed=udp://127.0.0.1:0", f"--model={model_name}", f"--spacing={spacing_m}"]
    with DaemonProcess(*options, python_command=arm_python) as daemon:
        daemon.send_blocks([samples], scene.rate_hz, speed=2, frame_bytes=9000)
        assert daemon.stop_and_count_analysed_samples() == len(samples)

    host_alarms = detect_alarms(load_model(model_name), samples, scene.rate_hz, spacing_m=spacing_m)
    assert host_alarms
    for record, alarm in zip(filter_by_type(daemon.records, "alarm"), host_alarms, strict=True):
        expected_fields = vars(alarm) | {"score": pytest.approx(alarm.score, abs=0.02)}
        assert {key: record[key] for key in expected_fields} == expected_fields

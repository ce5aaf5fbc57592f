"""A real systemd as PID 1 of private namespaces, which sees the machine read-only and runs one
daemon."""

import json
import os
import pathlib
import subprocess
import tempfile

import pytest
from harness import BUILD, dcpctl, wait_until

PROGRAM = pathlib.Path("/lib/systemd/systemd")

BOOT = """
set -e
mount --bind "$1" "$1"
mount -t tmpfs tmpfs /run
mkdir /run/dev
mount -t tmpfs tmpfs /run/dev
for name in null zero random urandom; do
    touch /run/dev/$name
    mount --bind /dev/$name /run/dev/$name
done
mount --move /run/dev /dev
mount --bind /proc/sys /proc/sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
for place in / /sys /proc/sys; do
    mount -o remount,bind,ro $place
done
exec env -i container=test SYSTEMD_UNIT_PATH="$1/units" "$2" --unit=dcpd.service
"""

UNIT = """
[Unit]
DefaultDependencies=no
[Service]
ExecStart={program} --listen {address}
NotifyAccess=main
FileDescriptorStoreMax=512
Restart=on-failure
StandardOutput=append:{log}
StandardError=inherit
"""


def new_cgroup():
    mounts = (line.split() for line in pathlib.Path("/proc/mounts").read_text().splitlines())
    place = next((mount[1] for mount in mounts if mount[2] == "cgroup2"), "/nonexistent")
    own = pathlib.Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip()
    group = pathlib.Path(f"{place}{own}/dcpd-test-{os.getpid()}")
    try:
        group.mkdir()
    except OSError:
        pytest.skip("needs the right to make a cgroup")
    return group


class Service:
    def __init__(self):
        trial = subprocess.run(["unshare", "-Cmpnuif", "--mount-proc", "true"], capture_output=True)
        if trial.returncode or not PROGRAM.exists():
            pytest.skip("needs systemd, and the right to make namespaces")
        self._group = new_cgroup()
        self._temporary = tempfile.TemporaryDirectory(prefix="dcpd-test-")
        folder = pathlib.Path(self._temporary.name)
        self.address, self.log = f"unix:{folder}/socket", folder / "log"
        (folder / "units").mkdir()
        (folder / "units/dcpd.service").write_text(
            UNIT.format(program=BUILD / "bin/dcpd", address=self.address, log=self.log)
        )
        enter = ["sh", "-c", f'echo $$ > {self._group}/cgroup.procs; exec "$@"', "-"]
        unshare = ["unshare", "-Cmpnuif", "--mount-proc", "--kill-child"]
        self._process = subprocess.Popen([*enter, *unshare, "sh", "-c", BOOT, "-", folder, PROGRAM])

    def await_start(self, count):
        wait_until(lambda: self.log.exists() and self.log.read_text().count("listening") == count)

    def status(self):
        return json.loads(dcpctl("status", "--json", "--address", self.address).stdout)

    def control(self, *arguments):
        pid = self._process.pid
        first = pathlib.Path(f"/proc/{pid}/task/{pid}/children").read_text().strip()
        command = ["nsenter", "-t", first, "-a", "systemctl", *arguments, "dcpd.service"]
        return subprocess.check_output(command, text=True, timeout=60).strip()

    def close(self):
        self._process.kill()
        self._process.wait()
        wait_until(lambda: "populated 0" in (self._group / "cgroup.events").read_text())
        for folder, _, _ in os.walk(self._group, topdown=False):
            os.rmdir(folder)
        self._temporary.cleanup()

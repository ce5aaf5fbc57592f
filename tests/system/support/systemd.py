"""A real systemd and journal as PID 1 of private namespaces. It sees the machine read-only, with
overlays that take whatever is installed."""

import json
import os
import pathlib
import subprocess
import tempfile

import pytest
from harness import dcpctl
from waiting import wait_until

PROGRAM = pathlib.Path("/lib/systemd/systemd")

BOOT = """
set -e
mount --bind "$1" "$1"
mount -t tmpfs tmpfs /run
mkdir /run/dev /run/dcpd /run/layers
mount --bind "$1/sockets" /run/dcpd
mount -t tmpfs tmpfs /run/dev
for name in null zero random urandom; do
    touch /run/dev/$name
    mount --bind /dev/$name /run/dev/$name
done
mount --move /run/dev /dev
for name in usr etc var lib; do
    [ -L /$name ] && continue
    layer=/run/layers/$name
    mkdir $layer $layer.work
    mount -t overlay overlay -o lowerdir=/$name,upperdir=$layer,workdir=$layer.work /$name
done
rm -rf /var/log/journal /var/lib/man-db/auto-update /etc/dpkg/dpkg.cfg.d/*
echo 0123456789abcdef0123456789abcdef > /etc/machine-id
mount --bind /proc/sys /proc/sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
for place in / /sys /proc/sys; do
    mount -o remount,bind,ro $place
done
exec env -i container=test SYSTEMD_GENERATOR_PATH=/nonexistent SYSTEMD_UNIT_PATH="$1/units:" \
    "$2" --unit=test.target
"""

# Nothing of an ordinary boot may run.
MASKED = ("sysinit.target", "basic.target", "systemd-journald-audit.socket")
NO_DEFAULTS = "[Unit]\nDefaultDependencies=no\n"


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


class Machine:
    def __init__(self):
        trial = subprocess.run(["unshare", "-Cmpnuif", "--mount-proc", "true"], capture_output=True)
        if trial.returncode or not PROGRAM.exists():
            pytest.skip("needs systemd, and the right to make namespaces")
        self._group = new_cgroup()
        self._temporary = tempfile.TemporaryDirectory(prefix="dcpd-test-")
        self.folder = folder = pathlib.Path(self._temporary.name)
        folder.chmod(0o1777)
        (folder / "sockets").mkdir()
        self.address = f"unix:{folder}/sockets/dcpd.sock"
        self.add_unit_file("test.target", f"{NO_DEFAULTS}Wants=systemd-journald.service\n")
        for kind in ("service", "socket"):
            self.add_unit_file(f"{kind}.d/test.conf", NO_DEFAULTS)
        for unit in MASKED:
            (folder / "units" / unit).symlink_to(os.devnull)
        enter = ["sh", "-c", f'echo $$ > {self._group}/cgroup.procs; exec "$@"', "-"]
        unshare = ["unshare", "-Cmpnuif", "--mount-proc", "--kill-child"]
        self._process = subprocess.Popen([*enter, *unshare, "sh", "-c", BOOT, "-", folder, PROGRAM])

    def await_boot(self):
        def is_up():
            assert self._process.poll() is None
            pid = self._process.pid
            self._first = pathlib.Path(f"/proc/{pid}/task/{pid}/children").read_text().strip()
            return self._first and os.path.exists(f"/proc/{self._first}/root/run/log/journal")

        wait_until(lambda: is_up() and self._is_systemd())
        self.run("systemctl", "start", "test.target")

    def _is_systemd(self):
        return pathlib.Path(f"/proc/{self._first}/comm").read_text() == "systemd\n"

    def add_unit_file(self, name, text):
        path = self.folder / "units" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)

    def run(self, *command, user=0, check=True, **options):
        """Runs a command inside the namespaces, with none of the test's variables."""
        enter = ["nsenter", "-t", self._first, "-a", "-S", str(user), "-G", str(user)]
        done = subprocess.run(
            [*enter, *command],
            capture_output=True,
            text=True,
            timeout=120,
            env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "TMPDIR": self.folder},
            **options,
        )
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done

    def show(self, name, unit="dcpd.service"):
        return self.run("systemctl", "show", "-P", name, unit).stdout.strip()

    def journal(self, *matches):
        self.run("journalctl", "--sync")
        return [*map(json.loads, self.run("journalctl", "-ojson", *matches).stdout.splitlines())]

    def status(self):
        return json.loads(dcpctl("status", "--json", "--address", self.address).stdout)

    def close(self):
        self._process.kill()
        self._process.wait()
        wait_until(lambda: "populated 0" in (self._group / "cgroup.events").read_text())
        for folder, _, _ in os.walk(self._group, topdown=False):
            os.rmdir(folder)
        self._temporary.cleanup()

"""Several nodes on one machine: network namespaces of the test's own, and certificates."""

import os
import socket
import subprocess

import pytest


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Network:
    """Nodes on a bridge that lies in a namespace too, and so leads nowhere else."""

    def __init__(self, count):
        self._switch = f"dcpd-{os.getpid()}"
        self._namespaces = []
        try:
            self._add(self._switch)
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs the right to make network namespaces")
        self._count = count
        for node in range(count):
            ip("-n", self._add(f"{self._switch}-{node}"), "link", "set", "lo", "up")
        self.hosts = self.add_bridge(0)

    def add_bridge(self, number, nodes=None):
        """Gives the nodes an interface ethN on it. Returns their addresses there."""
        bridge, interface, hosts = f"br{number}", f"eth{number}", []
        ip("-n", self._switch, "link", "add", "name", bridge, "up", "type", "bridge")
        for node in nodes or range(self._count):
            name, port = f"{self._switch}-{node}", f"port{number}-{node}"
            hosts.append(f"10.{77 + number}.0.{node + 1}")
            peer = ("peer", port, "netns", self._switch)
            ip("-n", name, "link", "add", interface, "type", "veth", *peer)
            ip("-n", name, "address", "add", f"{hosts[-1]}/24", "dev", interface)
            ip("-n", name, "link", "set", interface, "up")
            ip("-n", self._switch, "link", "set", port, "up", "master", bridge)
        return hosts

    def bytes_received(self, node, interface):
        counter = f"/sys/class/net/{interface}/statistics/rx_bytes"
        return int(subprocess.check_output([*self.inside(node), "cat", counter]))

    def is_drained(self, node):
        """Whether the peers have acknowledged all that this node has sent over TCP."""
        sockets = subprocess.check_output([*self.inside(node), "ss", "-Htn"], text=True)
        return all(line.split()[2] == "0" for line in sockets.splitlines())

    def _add(self, name):
        ip("netns", "add", name)
        self._namespaces.append(name)
        return name

    def inside(self, node):
        return ["ip", "netns", "exec", f"{self._switch}-{node}"]

    def plug(self, node):
        ip("-n", self._switch, "link", "set", f"port0-{node}", "master", "br0")

    def cut(self, node):
        """Packets vanish; no link goes down."""
        ip("-n", self._switch, "link", "set", f"port0-{node}", "nomaster")

    def close(self):
        for name in self._namespaces:
            ip("netns", "delete", name)


class Authority:
    def __init__(self, folder):
        self.folder = folder
        self._make("ca", "-addext", "basicConstraints=critical,CA:true")

    def _make(self, name, *options):
        key = (
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
            "-noenc",
            "-keyout",
            f"{name}.key",
        )
        command = ["openssl", "req", "-x509", *key, "-subj", f"/CN={name}", "-out", f"{name}.pem"]
        subprocess.run([*command, *options], cwd=self.folder, check=True, capture_output=True)

    def issue(self, name, host="127.0.0.1"):
        """The variables with which a daemon or a client uses the new certificate."""
        self._make(
            name,
            *("-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:false"),
            *("-addext", f"subjectAltName=DNS:{name},IP:{host}"),
        )
        files = {"CA": "ca.pem", "CERT": f"{name}.pem", "KEY": f"{name}.key"}
        return {f"DCPD_TLS_{what}": str(self.folder / file) for what, file in files.items()}


def spread_over(daemons, ranks_each=1, **variables):
    """An environment for on_ranks() that gives each daemon so many ranks."""
    return lambda rank: {"DCPD_ADDRESS": daemons[rank // ranks_each].address, **variables}


def served_by(daemon, **variables):
    """An environment for on_ranks() in which all ranks use this daemon."""
    return lambda rank: {"DCPD_ADDRESS": daemon.address, **variables}

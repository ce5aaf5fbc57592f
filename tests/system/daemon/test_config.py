"""Settings from flags, variables and the file."""

import codecs
import os
import pwd
import re
import subprocess

import pytest
from harness import BUILD, ROOT, dcpctl

SAMPLE = """\
# A comment.
memory = 64 GiB
linger = 90s
node = Node-7
listen = unix:/run/A.sock
listen = unix:/run/b.sock
peer-listen = localhost:7420
insecure-peers = yes
replica-ports = 7430-7439
"""


def dcpd(*flags, **variables):
    command = [BUILD / "bin/dcpd", *flags]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


@pytest.fixture
def check(tmp_path):
    def run(text, *flags, **variables):
        (tmp_path / "c").write_bytes(text if isinstance(text, bytes) else text.encode())
        return dcpd("--config", tmp_path / "c", "--check-config", *flags, **variables)

    return run


def values(done):
    assert done.returncode == 0, done.stderr
    return re.findall(r"^(\S+) += (.*?) +# ", done.stdout, re.MULTILINE)


def test_flags_come_before_variables_and_those_before_the_file(check, tmp_path):
    def memory(*flags, **variables):
        return re.search(
            "^memory += (.*?) +# (.*)", check(*flags, **variables).stdout, re.M
        ).groups()

    assert memory("")[1] == "default"
    assert memory(SAMPLE) == ("64.0 GiB", f"{tmp_path}/c:2")
    assert memory(SAMPLE, DCPD_MEMORY="2G") == ("2.0 GiB", "DCPD_MEMORY")
    assert memory(SAMPLE, "--memory", "3G", DCPD_MEMORY="2G") == ("3.0 GiB", "flag")
    listens = [v for key, v in values(check(SAMPLE, "--listen", "unix:/x")) if key == "listen"]
    assert listens == ["unix:/x"]


def test_the_daemon_runs_with_its_file(start_daemon, tmp_path):
    (tmp_path / "c").write_text("memory = 48M\nnode = from-the-file\n")
    status = start_daemon(DCPD_CONFIG=str(tmp_path / "c")).status()
    assert (status["memory"]["limit"], status["node"]) == (48 << 20, "from-the-file")


def test_however_it_was_saved_or_typed(check):
    expected = values(check(SAMPLE))
    assert ("listen", "unix:/run/A.sock") in expected and ("linger", "90 s") in expected
    shouted = re.sub(r"^[\w-]+|unix:|localhost|yes|GiB", lambda m: m[0].upper(), SAMPLE, flags=re.M)
    for variant in (
        codecs.BOM_UTF8 + SAMPLE.partition("\n")[2].encode(),
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace("\n", "\r"),
        SAMPLE.replace("\n", " \t\n\n   ").replace(" = ", "\t=  "),
        SAMPLE.replace(" = ", "=").rstrip(),
        SAMPLE.replace(" = ", ": "),
        SAMPLE.replace("\n", "  # why\n"),
        re.sub("= (.*)", r'= "\1"', SAMPLE),
        SAMPLE.replace("peer-listen", "peer_listen").replace("64 GiB", "64G"),
        f"[dcpd]\n;{'long ' * 5000}\n{SAMPLE}",
        shouted,
    ):
        assert values(check(variant)) == expected, variant


def test_a_section_is_for_one_user(check):
    name = pwd.getpwuid(os.geteuid()).pw_name
    for own in (name, os.geteuid()):
        text = f"[user {own}]\nnode = own\n[user other]\nnode = other\n[dcpd]\nnode = all\n"
        assert dict(values(check(text)))["node"] == "own"
    assert "node" not in dict(values(check("[user other]\nnode = other\n")))


def test_a_relative_path_starts_from_the_file(check, tmp_path):
    deep = "/".join(["d" * 100] * 4)
    (tmp_path / deep).mkdir(parents=True)
    assert dict(values(check(f"root = {deep}")))["root"] == f"{tmp_path}/{deep}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\r\n\r\nmemroy = 1G", "c:3: there is no key 'memroy'; the nearest is 'memory'"),
        ("mem = 1G", "the nearest is 'memory'"),
        ("max-memory = 1G", "the nearest is 'memory'"),
        ("metrics = :1", "the nearest is 'metrics-listen'"),
        ("tls-certificate = x", "the nearest is 'tls-cert'"),
        ("memory = lots", "c:1: memory: 'lots' is not a size"),
        ("memory = 64", "c:1: memory: '64' is less than 1 MiB; add a unit"),
        ("memory = 1G\nMEMORY = 2G", "c:2: memory is set in line 1 too"),
        ("node = a\nmemory 1G\nbad = 1", "c:2: write the line as KEY = VALUE"),
        ("[user other]\nlinger = soon", "c:2: linger: 'soon' is not a time"),
        ("[server]\nmemory = 1G", r"c:2: \[server\] is no section"),
        ("insecure-peers = maybe", "neither yes nor no"),
        ("metrics-listen = localhost", "c:1: metrics-listen: it needs a port"),
        ("peer-listen = 0.0.0.0:7420", "need mutual TLS"),
        ("\nroot = /nonexistent", "c:2: root: /nonexistent must be"),
        ("tls-ca = a\ntls-cert = b\ntls-key = c", "cannot use .*/a for TLS"),
        ("node = \x1b\n\x1b[2J = 1", r"no key '\\x1b\[2J'"),
        ("memory = 1G\0", "c: it is not UTF-8 text"),
        ("memory = 1G".encode("utf-16"), "c: it is not UTF-8 text; save it with the encoding"),
        ("\nnode =\N{NO-BREAK SPACE}a", "c:2: the line has a non-breaking space"),
        ('node = "a #b"', "c:1: the quote is not closed"),
        pytest.param("node = " + "a" * 9000, "c:1: the line is longer than", id="long"),
    ],
)
def test_a_fault_names_its_line_and_remedy(check, text, message):
    done = check(text)
    assert done.returncode == 2 and re.search(message, done.stderr), done.stderr


def test_a_file_that_is_named_must_be_there():
    done = dcpd("--config", "/nonexistent/dcpd.conf")
    assert done.returncode == 2 and "cannot read the configuration file" in done.stderr


def test_every_setting_and_flag_is_in_the_example_and_the_pages(check):
    def page(name):
        return (ROOT / "deploy/man" / name).read_text().replace("\\-", "-")

    others, _, settings = dcpd("--help").stdout.partition("Settings.")
    keys = set(re.findall(r"^  --([\w-]+)", settings, re.MULTILINE))
    example = (ROOT / "deploy/dcpd.conf").read_text()
    assert keys == set(re.findall(r"^#([\w-]+) =", example, re.MULTILINE))
    assert all(f"{key} = " in page("dcpd.conf.5") for key in keys)
    assert all(flag in page("dcpd.8") for flag in re.findall(r"--[\w-]+", others))
    # Another user's lines are checked, and need no files.
    assert check("[user other]\n" + re.sub(r"^#(?=\S)", "", example, flags=re.M)).returncode == 0

    for command in re.findall(r"dcpctl ([a-z]+) [^\n]*\n(?=       d|\n)", dcpctl("--help").stdout):
        text = dcpctl(command, "--help").stdout
        assert f"Example: dcpctl {command} " in text and "xit code" in text
        flags = re.findall(r"^  (--[\w-]+)", text, re.MULTILINE)
        assert all(word in page("dcpctl.1") for word in (command, *flags))

"""The examples in deploy/ that can only be checked statically."""

import re
import shlex
import subprocess

import kubernetes_validate
import yaml
from harness import BUILD, ROOT

EXAMPLES = ROOT / "deploy/examples"


def test_the_kubernetes_objects_fit_their_schema_and_the_daemon():
    objects = list(yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text()))
    for one in objects:
        kubernetes_validate.validate(one, kubernetes_validate.latest_version(), strict=True)
    daemon, trainer = (o["spec"]["template"]["spec"]["containers"][0] for o in objects[::2])
    variables = {entry["name"]: entry.get("value", "node1") for entry in daemon["env"]}
    command = [BUILD / "bin/dcpd", *daemon["command"][1:], "--check-config"]
    settings = subprocess.check_output(command, env=variables, text=True)
    assert all(f"# {name}\n" in settings for name in variables if name.startswith("DCPD_"))
    address = next(entry["value"] for entry in trainer["env"] if entry["name"] == "DCPD_ADDRESS")
    assert re.search(f"listen += {address} ", settings)
    assert daemon["securityContext"]["runAsUser"] == trainer["securityContext"]["runAsUser"]


def test_the_dockerfile_names_files_that_exist():
    text = (EXAMPLES / "Dockerfile").read_text()
    copied = [shlex.split(line)[1] for line in text.splitlines() if line.startswith("COPY")]
    named = [*copied, *re.findall(r"/source/(\S+)", text)]
    assert len(named) == 4 and all((ROOT / name).exists() for name in named)

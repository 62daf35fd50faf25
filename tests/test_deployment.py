"""The systemd unit and the Kubernetes manifest, under the tools that validate such files."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import typer.main
import yaml

from engine._cli import app

FOLDER = Path(__file__).parents[1] / "examples" / "deployment"
UNIT, MANIFEST = (FOLDER / "floodmark.service").read_text(), yaml.safe_load((FOLDER / "kubernetes.yaml").read_text())
POD = MANIFEST["spec"]["template"]["spec"]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze on the PATH")
def test_systemd_accepts_the_unit(tmp_path):
    """The tool wants the program to exist, and only warns of a setting that it does not know."""
    (path := tmp_path / "floodmark.service").write_text(UNIT.replace("/opt/floodmark/bin/floodmark", sys.executable))
    done = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert done.returncode == 0 and "floodmark.service" not in done.stderr, done.stderr


def test_the_manifest_has_the_schema_of_kubernetes():
    kubernetes_validate.validate(MANIFEST, kubernetes_validate.latest_version(), strict=True)
    assert POD["securityContext"]["fsGroup"] == POD["securityContext"]["runAsGroup"]


def test_the_command_has_the_flags_of_both():
    (line,) = (each for each in UNIT.replace("\\\n", "").splitlines() if each.startswith("ExecStart="))
    known = {flag for each in typer.main.get_command(app).commands["run"].params for flag in each.opts}
    for command in (shlex.split(line), POD["containers"][0]["command"]):
        assert command[1] == "run" and {each for each in command if each.startswith("--")} < known

"""The files in deploy/, checked as far as is possible without Docker or AWS."""

import os
import re
import shutil
import subprocess
import sys
import textwrap

import pytest
import yaml

from evaluator.limits import sandbox


@pytest.mark.skipif(bool(sandbox.why_unavailable()), reason="no namespaces here")
def test_ray_up_s_login_shell_finds_the_image_s_programs(root, tmp_path):
    from ray.autoscaler._private.command_runner import _with_interactive

    dockerfile = (root / "deploy/Dockerfile").read_text()
    (step,) = re.findall(r"^RUN (.*/etc/profile\.d/.*)", dockerfile, re.MULTILINE)
    (tmp_path / ".bashrc").touch()
    # The Dockerfile's step runs on an empty /etc/profile.d, and then Ray's own shell command does.
    private = ["bwrap", "--dev-bind", "/", "/", "--tmpfs", "/etc/profile.d"]
    script = f"{step} && {' '.join(_with_interactive('command -v ray'))}"
    variables = {"PROCGEN_KIT_VENV": sys.prefix, "HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    done = subprocess.run(
        [*private, "sh", "-c", script],
        env=variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        start_new_session=True,
    )
    assert done.stdout.strip() == f"{sys.prefix}/bin/ray", done.stderr


def test_the_image_asks_nvidia_s_runtime_for_the_gpus(root):
    lines = re.findall(r"^ENV (.*)", (root / "deploy/Dockerfile").read_text(), re.MULTILINE)
    variables = dict(each.split("=", 1) for line in lines for each in line.split())
    assert variables["NVIDIA_VISIBLE_DEVICES"] == "all"
    # `utility` provides NVML, the library through which the judge and Ray find GPUs.
    assert set(variables["NVIDIA_DRIVER_CAPABILITIES"].split(",")) == {"compute", "utility"}


def test_ray_up_copies_the_submission_without_its_environment_or_outputs(root):
    cluster = yaml.safe_load((root / "deploy/ray-cluster.yaml").read_text())
    assert cluster["file_mounts"] == {"/root/submission": "."}
    (patterns,) = cluster["rsync_filter"]
    assert {".venv/", "outputs/", "evaluations/"} <= set((root / patterns).read_text().split())


@pytest.mark.parametrize(("notice_status", "signalled"), [(0, ["job1", "job2"]), (22, [])])
def test_a_spot_notice_sends_each_job_sigterm(root, tmp_path, notice_status, signalled):
    template = (root / "deploy/batch-stack.yaml").read_text()
    script = textwrap.dedent(re.search(r"<<'SCRIPT'\n(.*?) *SCRIPT\n", template, re.DOTALL)[1])
    mocks = {  # They are the only programs on PATH, so the script can reach nothing real.
        "sleep": "[ ! -e slept ] && : >slept",
        "curl": f'case "$*" in *PUT*) echo T;; *"token: T "*instance-action) exit {notice_status};;'
        " *) exit 22;; esac",
        "docker": 'case $1 in ps) echo job1; echo job2;; *) echo "$*" >>sent;; esac',
    }
    for name, body in mocks.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "sent").touch()
    command = [shutil.which("sh"), "-c", script]
    subprocess.run(command, cwd=tmp_path, env={"PATH": str(tmp_path)}, check=True)
    sent = (tmp_path / "sent").read_text().splitlines()
    assert sent == [f"kill --signal TERM {job}" for job in signalled]

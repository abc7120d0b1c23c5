"""AWS Batch and S3, tested against a local moto server."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest
import yaml

from procgen_kit.cloud import batch
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.sweeps.record import Sweep

pytestmark = pytest.mark.slow
SECRET = "arn:aws:secretsmanager:us-east-1:123456789012:secret:procgen-kit/wandb-AbCdEf"


class Aws:
    def __init__(self, file):
        import boto3

        self.file, self.requests = file, []
        self.s3, self.client = boto3.client("s3"), boto3.client("batch")
        self.s3.create_bucket(Bucket="mine")
        role = boto3.client("iam").create_role(RoleName="batch", AssumeRolePolicyDocument="{}")[
            "Role"
        ]["Arn"]
        made = self.client.create_compute_environment(
            computeEnvironmentName="cpus", type="UNMANAGED", state="ENABLED", serviceRole=role
        )
        order = [{"order": 1, "computeEnvironment": made["computeEnvironmentArn"]}]
        self.client.create_job_queue(
            jobQueueName="jobs", state="ENABLED", priority=1, computeEnvironmentOrder=order
        )
        self.settings = {
            "region": "us-east-1",
            "queue": "jobs",
            "image": "kit:latest",
            "storage": "s3://mine/sweeps",
        }
        self.settings |= {
            "job_role": role,
            "execution_role": role,
            "vcpus": 1,
            "secrets": {"WANDB_API_KEY": SECRET},
        }
        self.write()
        self.client.meta.events.register("provide-client-params.batch.*", self._record_request)

    def write(self, **changes):
        self.file.write_text(yaml.safe_dump(self.settings | changes))

    def sent(self, operation):
        return [params for name, params in self.requests if name == operation]

    def stored(self):
        return [each["Key"] for each in self.s3.list_objects_v2(Bucket="mine").get("Contents", ())]

    def _record_request(self, params, model, **_):
        check_aws_limits(model.name, params)
        self.requests.append((model.name, params))


def check_aws_limits(operation, request):
    """Check a request against AWS's documented limits, few of which moto enforces."""
    assert len(json.dumps(request)) <= 30 * 1024
    for key in {"jobName", "jobDefinitionName"} & request.keys():
        assert re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,127}", request[key])
    if "arrayProperties" in request:
        assert 2 <= request["arrayProperties"]["size"] <= 10_000
    if operation == "DescribeJobs":
        assert 1 <= len(request["jobs"]) <= 100
    if operation == "RegisterJobDefinition":
        retries, container = request["retryStrategy"], request["containerProperties"]
        assert request["timeout"]["attemptDurationSeconds"] >= 60 and 1 <= retries["attempts"] <= 10
        assert len(retries["evaluateOnExit"]) <= 5
        needs = {each["type"]: int(each["value"]) for each in container["resourceRequirements"]}
        assert needs["VCPU"] >= 1 and needs["MEMORY"] >= 4 and needs.get("GPU", 1) >= 1
        assert not any(each["name"].startswith("AWS_BATCH") for each in container["environment"])


@pytest.fixture
def aws(tmp_path, monkeypatch):
    import requests
    from moto.core.config import default_user_config
    from moto.server import ThreadedMotoServer

    monkeypatch.setitem(default_user_config, "batch", {"use_docker": False})
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    address = "http://{}:{}".format(*server.get_host_and_port())
    variables = {
        "ENDPOINT_URL": address,
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
    }
    for name, value in (variables | {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setattr("boto3.DEFAULT_SESSION", None)
    made = Aws(tmp_path / "aws.yaml")
    monkeypatch.setattr(batch, "_client", lambda region: made.client)
    yield made
    requests.post(f"{address}/moto-api/reset")
    server.stop()


@pytest.fixture
def submit(cli, aws, tiny, tmp_path):
    return lambda *flags: cli(
        "batch", "submit", tiny, f"--aws={aws.file}", f"--out={tmp_path}/sweep", *flags
    )


def test_the_cost_is_printed_and_nothing_is_submitted_without_confirmation(submit, aws):
    status, printed = submit("--games=all", "--set=stop.timesteps_total=8e6")
    assert status == 2 and "32.0 instance-hours" in printed and "$16.83" in printed
    assert "price table of 2026-12-26" in printed and "Nothing was submitted" in printed
    assert aws.requests == [] and aws.stored() == []


@pytest.mark.parametrize(("seeds", "sizes"), [(1, [None]), (3, [3]), (7, [3, 3, None])])
def test_runs_are_submitted_as_array_jobs_within_aws_limits(
    submit, aws, cli, tmp_path, monkeypatch, seeds, sizes
):
    monkeypatch.setattr(batch, "MAX_ARRAY_SIZE", 3)
    status, printed = submit("--yes", f"--seeds={seeds}", f"--experiment-name=é {'long ' * 15}x")
    assert status == 0, printed
    jobs, (definition,) = aws.sent("SubmitJob"), aws.sent("RegisterJobDefinition")
    assert [job.get("arrayProperties", {}).get("size") for job in jobs] == sizes
    assert [job["containerOverrides"]["command"][-1] for job in jobs] == ["0", "3", "6"][
        : len(sizes)
    ]
    assert definition["containerProperties"]["secrets"] == [
        {"name": "WANDB_API_KEY", "valueFrom": SECRET}
    ]
    assert definition["retryStrategy"]["evaluateOnExit"][-1]["action"] == "EXIT"
    # moto reports every job as succeeded.
    assert cli("batch", "status", tmp_path / "sweep") == (0, f"{seeds} succeeded\n")


def test_status_shows_why_an_array_s_children_failed(submit, aws, cli, tmp_path):
    from botocore.stub import Stubber

    assert submit("--yes", "--seeds=4")[0] == 0
    job = {"jobId": "a", "jobName": "n", "jobQueue": "q", "jobDefinition": "d", "startedAt": 0}
    job |= {"status": "FAILED", "statusReason": "Array Child Job failed"}
    job["arrayProperties"] = {"size": 4, "statusSummary": {"FAILED": 3, "SUCCEEDED": 1}}
    killed = {"container": {"exitCode": 137, "reason": "OutOfMemoryError: Container killed"}}
    timed_out = {"statusReason": "Job attempt duration exceeded timeout"}
    first, *rest = (
        {"jobId": f"a:{i}", "jobName": "n"} | why
        for i, why in enumerate([killed, timed_out, killed])
    )
    with Stubber(aws.client) as stub:  # moto fails no job. The stub checks against AWS's schema.
        stub.add_response("describe_jobs", {"jobs": [job]})
        request = {"arrayJobId": "a", "jobStatus": "FAILED"}
        stub.add_response("list_jobs", {"jobSummaryList": [first], "nextToken": "2"}, request)
        stub.add_response("list_jobs", {"jobSummaryList": rest}, request | {"nextToken": "2"})
        printed = cli("batch", "status", tmp_path / "sweep")[1]
    assert printed.splitlines() == [
        "3 failed, 1 succeeded",
        "a: Array Child Job failed",
        "a:0 and 1 more: OutOfMemoryError: Container killed; exit status 137",
        "a:1: Job attempt duration exceeded timeout",
    ]


def test_active_jobs_are_not_submitted_twice_and_can_be_cancelled(submit, aws, cli, tmp_path):
    def still_waiting(parsed, **_):  # moto finishes jobs instantly, so make them look queued.
        for job in parsed["jobs"]:
            job["status"] = "RUNNABLE"

    aws.client.meta.events.register("after-call.batch.DescribeJobs", still_waiting)
    assert submit("--yes")[0] == 0
    status, printed = submit("--yes")
    assert status == 2 and "has active jobs" in printed and len(aws.sent("SubmitJob")) == 1
    assert "Jobs cancelled: 1" in cli("batch", "cancel", tmp_path / "sweep")[1]
    assert len(aws.sent("TerminateJob")) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"secrets": {"WANDB_API_KEY": "hunter2"}}, "never the secret itself"),
        ({"attempts": 11}, "attempts should be less than or equal to 10"),
        ({"time_limit_s": 59}, "time_limit_s should be greater than or equal to 60"),
        ({"storage": "s3://absent"}, "AWS failed while looking for s3://absent"),
    ],
)
def test_bad_settings_are_refused_and_a_secret_is_never_shown(submit, aws, change, message):
    aws.write(**change)
    status, printed = submit("--yes")
    assert status != 0 and message in printed and "hunter2" not in printed and not aws.requests


def test_a_job_saves_on_sigterm_and_resumes_from_s3(submit, aws, cli, root, tmp_path):
    flags = ("--yes", "--seeds=2", "--set=stop.timesteps_total=3072", "--episodes=1")
    assert submit(*flags)[0] == 0
    _, *words = aws.sent("SubmitJob")[0]["containerOverrides"]["command"]

    def start():
        (scratch := tmp_path / "machine").mkdir(exist_ok=True)
        variables = {
            "AWS_BATCH_JOB_ARRAY_INDEX": "1",
            "TMPDIR": str(scratch),
            "PYTHONPATH": str(root),
        }
        return subprocess.Popen([sys.executable, *words], cwd=scratch, env=os.environ | variables)

    job = start()
    while not list(tmp_path.glob("machine/*/runs/*/*/checkpoints")):
        with pytest.raises(subprocess.TimeoutExpired):
            job.wait(0.05)
    job.send_signal(signal.SIGTERM)
    assert job.wait(120) == batch.SIGTERM_EXIT_STATUS and any(
        "/checkpoints/" in key for key in aws.stored()
    )
    assert start().wait(300) == 0

    status, printed = cli("batch", "collect", tmp_path / "sweep")
    run = tmp_path / "sweep/runs/trial-000/starpilot-1"
    assert status == 1 and "unfinished" in printed and not (run / "checkpoints").exists()
    steps = [row["timesteps_total"] for row in read_metrics(run)]
    assert steps == sorted(set(steps)) and steps[0] == 64 and steps[-1] > 3072 - 64
    assert json.loads((run / "run.json").read_text())["started_from"] and list(
        run.glob("rollouts/*")
    )
    assert "Runs to submit: 1," in submit(*flags)[1]


def test_a_sweep_keeps_its_runs_in_s3(aws, submission):
    submission.env |= {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    status, printed = submission.run_warm("sweep", "--storage=s3://mine/kept", "--out=sweep")
    assert status == 0 and Sweep.read(submission.path / "sweep").is_finished, printed
    assert any(key.endswith("starpilot-1/checkpoints/step-000000256.npz") for key in aws.stored())
    assert len(read_metrics(submission.path / "sweep/runs/trial-000/starpilot-1")) == 4


def test_the_deployment_files_pass_their_linters(root):
    from cfnlint.api import lint_all
    from ray.autoscaler._private.util import validate_config

    from evaluator.documents.parser import read_yaml
    from procgen_kit.cloud.settings import AwsSettings

    found = lint_all((root / "deploy/batch-stack.yaml").read_text())
    assert [each for each in found if not each.rule.id.startswith("I")] == []
    validate_config(yaml.safe_load((root / "deploy/ray-cluster.yaml").read_text()))
    assert read_yaml(root / "deploy/aws.yaml").read_as(AwsSettings).gpus == 1


def test_a_job_trains_a_tensorflow_experiment(aws, root, tiny, tmp_path):
    # New processes, because RLlib checks for TensorFlow only once.
    command = [sys.executable, "-m", "procgen_kit", "batch", "submit", tiny, f"--aws={aws.file}"]
    changes = ("run=PPO", "config.model.custom_model=impala_cnn_tf", "stop.timesteps_total=64")
    command += ["--yes", f"--out={tmp_path}/sweep", *(f"--set={each}" for each in changes)]
    subprocess.run(command, cwd=root, check=True)
    (orders,) = (key for key in aws.stored() if key.endswith("/orders.json"))
    key = "/".join(orders.split("/")[-3:-1])
    job = ["-m", "procgen_kit.cloud.job", Sweep.read(tmp_path / "sweep").storage, key, "0"]
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    subprocess.run([sys.executable, *job], cwd=root, env=variables, check=True)
    (log,) = (key for key in aws.stored() if key.endswith("/output.log"))
    assert b"fp32, TensorFlow" in aws.s3.get_object(Bucket="mine", Key=log)["Body"].read()

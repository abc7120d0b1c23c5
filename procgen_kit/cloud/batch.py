"""Send a sweep to AWS Batch, see how it stands, cancel it, and collect it."""

import re
import secrets
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evaluator.documents.errors import InputError
from evaluator.documents.storage import Format
from procgen_kit.cloud.settings import AwsSettings
from procgen_kit.sweeps.record import StageResult, Sweep
from procgen_kit.sweeps.stage_task import StageTask, stored_outcome
from procgen_kit.sweeps.storage import S3, aws_errors

JOBS, ORDERS = Format("procgen-kit batch", 1), Format("procgen-kit batch orders", 1)
STOPPED = 143  # The status of a job that saved its work on SIGTERM.
LONGEST_ARRAY, MOST_DESCRIBED = 10_000, 100
_ENDED = ("SUCCEEDED", "FAILED")


def legs_of(sweep: Sweep) -> list[StageTask]:
    return [
        task
        for n, t in sweep.trials.items()
        for task in StageTask.all_of(sweep.plan, n, t.point, 1, n)
    ]


def unfinished(sweep: Sweep) -> list[StageTask]:
    outcomes = [(task, stored_outcome(task, sweep.path / task.key)) for task in legs_of(sweep)]
    return [task for task, outcome in outcomes if not outcome or outcome.failure]


def collect(sweep: Sweep, checkpoints: bool) -> None:
    """Fetch the runs, and record each trial whose runs have all ended."""
    storage = S3(str(sweep.storage))
    storage.fetch(
        "runs", sweep.path / "runs", lambda name: checkpoints or "/checkpoints/" not in name
    )
    for name, trial in sweep.trials.items():
        tasks = StageTask.all_of(sweep.plan, name, trial.point, 1, name)
        runs = {task.run: o for task in tasks if (o := stored_outcome(task, sweep.path / task.key))}
        if len(runs) == len(tasks):
            result = StageResult(point=trial.point, came_from=name, runs=runs)
            sweep.trials[name] = trial.model_copy(update={"results": (result,), "ended": True})
    sweep.write()


def submit(sweep: Sweep, tasks: list[StageTask], aws: AwsSettings) -> list[str]:
    """The code travels through S3, so the image needs building only when its libraries change."""
    key = f"orders/{secrets.token_hex(4)}"
    with tempfile.TemporaryDirectory() as scratch:
        shutil.make_archive(f"{scratch}/code", "zip", sweep.snapshot)
        orders = {"cpus": aws.vcpus, "legs": [task.model_dump(mode="json") for task in tasks]}
        ORDERS.write(Path(scratch, "orders.json"), orders)
        S3(str(sweep.storage)).store(Path(scratch), key)

    name = re.sub(r"[^A-Za-z0-9_-]", "_", f"procgen-kit-{sweep.plan.name}")[:119]
    name, client, ids = f"{name}-{sweep.plan.short_name}", _client(aws.region), []
    command = ["python", "-m", "procgen_kit.cloud.job", str(sweep.storage), key]
    with aws_errors("submitting to Batch"):
        definition = client.register_job_definition(**_definition(name, aws))["jobDefinitionArn"]
        for first in range(0, len(tasks), LONGEST_ARRAY):
            size = min(LONGEST_ARRAY, len(tasks) - first)
            job = client.submit_job(
                jobName=name,
                jobQueue=aws.queue,
                jobDefinition=definition,
                containerOverrides={"command": [*command, str(first)]},
                **({"arrayProperties": {"size": size}} if size > 1 else {}),  # An array has two.
            )
            ids.append(job["jobId"])
            # At once, so that what was sent can be cancelled even if the next request fails.
            JOBS.write(sweep.path / "batch.json", {"region": aws.region, "jobs": ids})
    return ids


def states(folder: Path) -> tuple[Counter[str], list[str]]:
    """How many of the last submission's runs are in each state, and what Batch says of failures."""
    counts: Counter[str] = Counter()
    reasons = []
    for job in _described(folder):
        summary = Counter(job.get("arrayProperties", {}).get("statusSummary", {}))
        counts += +summary or Counter(
            {job["status"]: job.get("arrayProperties", {}).get("size", 1)}
        )
        if job["status"] != "SUCCEEDED" and job.get("statusReason"):
            reasons.append(f"{job['jobId']}: {job['statusReason']}")
    return counts, reasons


def under_way(folder: Path) -> list[str]:
    if not (folder / "batch.json").exists():
        return []
    return [job["jobId"] for job in _described(folder) if job["status"] not in _ENDED]


def cancel(folder: Path) -> int:
    """Terminating covers waiting jobs too, and an array's children."""
    client, ids = _client(_stored(folder)["region"]), under_way(folder)
    with aws_errors("cancelling"):
        for each in ids:
            client.terminate_job(jobId=each, reason="Cancelled by procgen-kit batch cancel")
    return len(ids)


def _definition(name: str, aws: AwsSettings) -> dict[str, Any]:
    needs = {"VCPU": aws.vcpus, "MEMORY": round(aws.memory_gib * 1024), "GPU": aws.gpus}
    return {
        "jobDefinitionName": name,
        "type": "container",
        "containerProperties": {
            "image": aws.image,
            "jobRoleArn": aws.job_role,
            "executionRoleArn": aws.execution_role,
            "resourceRequirements": [{"type": k, "value": str(v)} for k, v in needs.items() if v],
            "environment": [{"name": "AWS_DEFAULT_REGION", "value": aws.region}],
            "secrets": [{"name": k, "valueFrom": arn} for k, arn in aws.secrets.items()],
        },
        "timeout": {"attemptDurationSeconds": aws.time_limit_s},
        "retryStrategy": {
            "attempts": aws.attempts,
            "evaluateOnExit": [
                {"onStatusReason": "Host EC2*", "action": "RETRY"},  # A spot instance, taken back.
                {"onExitCode": str(STOPPED), "action": "RETRY"},
                {"onReason": "*", "action": "EXIT"},  # Batch retries whatever matches no line.
            ],
        },
    }


def _described(folder: Path) -> Iterator[dict[str, Any]]:
    stored = _stored(folder)
    client, ids = _client(stored["region"]), stored["jobs"]
    with aws_errors("asking Batch"):
        for first in range(0, len(ids), MOST_DESCRIBED):
            yield from client.describe_jobs(jobs=ids[first : first + MOST_DESCRIBED])["jobs"]


def _stored(folder: Path) -> dict[str, Any]:
    if not (folder / "batch.json").exists():
        raise InputError(
            f"{folder}: not sent to Batch. Name the folder that `batch submit` printed."
        )
    return JOBS.read(folder / "batch.json")


def _client(region: str) -> Any:
    import boto3

    return boto3.client("batch", region_name=region)

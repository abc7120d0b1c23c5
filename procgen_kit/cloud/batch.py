"""Submit a sweep to AWS Batch, check its status, cancel it, and collect its results."""

import re
import secrets
import shutil
import tempfile
from collections import Counter, defaultdict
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
SIGTERM_EXIT_STATUS = 143  # The exit status of a job that received SIGTERM and saved a checkpoint.
MAX_ARRAY_SIZE, MAX_JOBS_PER_QUERY = 10_000, 100  # Limits of the AWS Batch API.
_ENDED = ("SUCCEEDED", "FAILED")


def unfinished_tasks(sweep: Sweep) -> list[StageTask]:
    """Return a task for each run that has not finished or has failed."""
    return [
        task
        for name, trial in sweep.trials.items()
        for task in StageTask.all_of(sweep.plan, name, trial.point, 1, name)
        if not (outcome := stored_outcome(task, sweep.path / task.key)) or outcome.failure
    ]


def collect(sweep: Sweep, checkpoints: bool) -> None:
    """Download the runs from S3, and record the result of each trial whose runs have all ended."""
    sweep.download_runs(checkpoints)
    for name, trial in sweep.trials.items():
        tasks = StageTask.all_of(sweep.plan, name, trial.point, 1, name)
        runs = {task.run: o for task in tasks if (o := stored_outcome(task, sweep.path / task.key))}
        if len(runs) == len(tasks):
            result = StageResult(point=trial.point, came_from=name, runs=runs)
            sweep.trials[name] = trial.model_copy(update={"results": (result,), "ended": True})
    sweep.write()


def submit(sweep: Sweep, tasks: list[StageTask], aws: AwsSettings) -> list[str]:
    """Submit `tasks` and return the job IDs. Jobs get the code from S3, not from their image."""
    key = f"orders/{secrets.token_hex(4)}"
    with tempfile.TemporaryDirectory() as scratch:
        shutil.make_archive(f"{scratch}/code", "zip", sweep.snapshot)
        orders = {"cpus": aws.vcpus, "legs": [task.model_dump(mode="json") for task in tasks]}
        ORDERS.write(Path(scratch, "orders.json"), orders)
        S3(str(sweep.storage)).store(Path(scratch), key)

    name = re.sub(r"[^A-Za-z0-9_-]", "_", f"procgen-kit-{sweep.plan.name}")[:119]
    name = f"{name}-{sweep.plan.digest}"
    client = _client(aws.region)
    ids = []
    command = ["python", "-m", "procgen_kit.cloud.job", str(sweep.storage), key]
    with aws_errors("submitting to Batch"):
        definition = client.register_job_definition(**_job_definition(name, aws))[
            "jobDefinitionArn"
        ]
        for first in range(0, len(tasks), MAX_ARRAY_SIZE):
            size = min(MAX_ARRAY_SIZE, len(tasks) - first)
            job = client.submit_job(
                jobName=name,
                jobQueue=aws.queue,
                jobDefinition=definition,
                containerOverrides={"command": [*command, str(first)]},
                **({"arrayProperties": {"size": size}} if size > 1 else {}),  # Arrays need 2+ jobs.
            )
            ids.append(job["jobId"])
            # Record each job now, so that it can be cancelled even if the next request fails.
            JOBS.write(sweep.path / "batch.json", {"region": aws.region, "jobs": ids})
    return ids


def job_states(folder: Path) -> tuple[Counter[str], list[str]]:
    """Return how many of the last submitted runs are in each state, and Batch's status reasons."""
    counts: Counter[str] = Counter()
    reasons = []
    for job in _describe_jobs(folder):
        array = job.get("arrayProperties", {})
        summary = +Counter(array.get("statusSummary", {}))  # Unary plus drops the zero counts.
        counts += summary or Counter({job["status"]: array.get("size", 1)})
        if job["status"] != "SUCCEEDED" and (reason := _reason(job)):
            reasons.append(f"{job['jobId']}: {reason}")
        if summary["FAILED"]:  # An array's own reason only says that a child failed.
            reasons += _child_failures(folder, job["jobId"])
    return counts, reasons


def active_jobs(folder: Path) -> list[str]:
    if not (folder / "batch.json").exists():
        return []
    return [job["jobId"] for job in _describe_jobs(folder) if job["status"] not in _ENDED]


def cancel(folder: Path) -> int:
    """Terminate all running and queued jobs, with their array children. Return how many."""
    client = _client(_read_job_record(folder)["region"])
    ids = active_jobs(folder)
    with aws_errors("cancelling"):
        for each in ids:
            client.terminate_job(jobId=each, reason="Cancelled by procgen-kit batch cancel")
    return len(ids)


def _job_definition(name: str, aws: AwsSettings) -> dict[str, Any]:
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
                {"onStatusReason": "Host EC2*", "action": "RETRY"},  # A reclaimed spot instance.
                {"onExitCode": str(SIGTERM_EXIT_STATUS), "action": "RETRY"},
                {"onReason": "*", "action": "EXIT"},  # Batch retries if no rule matches.
            ],
        },
    }


def _child_failures(folder: Path, array_id: str) -> list[str]:
    """Return one line for each distinct reason that an array's children failed."""
    paginator = _client(_read_job_record(folder)["region"]).get_paginator("list_jobs")
    by_reason: dict[str, list[str]] = defaultdict(list)
    with aws_errors("querying Batch"):
        for page in paginator.paginate(arrayJobId=array_id, jobStatus="FAILED"):
            for child in page["jobSummaryList"]:
                by_reason[_reason(child) or "Batch gives no reason"].append(child["jobId"])
    return [
        f"{first} and {len(others):,} more: {reason}" if others else f"{first}: {reason}"
        for reason, (first, *others) in by_reason.items()
    ]


def _reason(job: dict[str, Any]) -> str:
    """Join the job's reason and its container's, which is where a lack of memory is reported."""
    container = job.get("container", {})
    status = container.get("exitCode") and f"exit status {container['exitCode']}"
    return "; ".join(filter(None, (job.get("statusReason"), container.get("reason"), status)))


def _describe_jobs(folder: Path) -> Iterator[dict[str, Any]]:
    stored = _read_job_record(folder)
    client = _client(stored["region"])
    ids = stored["jobs"]
    with aws_errors("querying Batch"):
        for first in range(0, len(ids), MAX_JOBS_PER_QUERY):
            yield from client.describe_jobs(jobs=ids[first : first + MAX_JOBS_PER_QUERY])["jobs"]


def _read_job_record(folder: Path) -> dict[str, Any]:
    if not (folder / "batch.json").exists():
        raise InputError(f"{folder}: not submitted. Name the folder that `batch submit` printed.")
    return JOBS.read(folder / "batch.json")


def _client(region: str) -> Any:
    import boto3

    return boto3.client("batch", region_name=region)

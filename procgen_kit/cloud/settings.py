"""The settings in `aws.yaml` (a Batch queue and each job's resources), and a cost estimate."""

import math
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from evaluator.documents.parser import read_yaml
from evaluator.documents.settings import Settings
from procgen_kit.notes import format_note
from procgen_kit.sweeps.storage import S3_URL

_SECRET_ARN = re.compile(
    r"arn:aws[\w-]*:(secretsmanager:[\w-]+:\d{12}:secret:|ssm:[\w-]+:\d{12}:parameter/)\S+"
)
Role = Annotated[str, Field(pattern=r"^arn:aws[\w-]*:iam::\d{12}:role/\S+$")]


class AwsSettings(Settings):
    region: str = Field(pattern=r"^[a-z0-9-]+$")
    queue: str = Field(min_length=1)
    image: str = Field(min_length=1, max_length=255)
    storage: str
    job_role: Role
    execution_role: Role

    instance: str = "g4dn.xlarge"
    price_per_hour: PositiveFloat | None = None
    vcpus: PositiveInt = 4
    memory_gib: float = Field(default=14, ge=1)
    gpus: NonNegativeInt = 1
    time_limit_s: int = Field(default=9000, ge=60)
    attempts: int = Field(default=5, ge=1, le=10)
    secrets: dict[str, str] = Field(default_factory=dict)

    @field_validator("storage")
    @classmethod
    def _check_s3_url(cls, url: str) -> str:
        if not S3_URL.fullmatch(url):
            raise ValueError(f"storage should be s3://bucket/prefix, not {url!r}.")
        return url.rstrip("/")

    @field_validator("secrets", mode="before")
    @classmethod
    def _check_secret_arns(cls, given: Any) -> Any:
        """Accept only ARNs. Errors must not show the value, which could be the secret itself."""
        if not isinstance(given := given or {}, dict):
            raise ValueError("secrets should hold `VARIABLE: arn` lines.")
        for name, reference in given.items():
            if not re.fullmatch(r"(?!AWS_BATCH)[A-Za-z_]\w*", str(name)):
                raise ValueError("secrets should have variable names as keys, like WANDB_API_KEY.")
            if not _SECRET_ARN.fullmatch(str(reference)):
                raise ValueError(
                    f"secrets.{name} should be the ARN of a secret in Secrets Manager or Parameter "
                    "Store, and never the secret itself. Move it there, out of this file."
                )
        return given


def describe_cost(aws: AwsSettings, hours: list[float], speed: float) -> str:
    """Describe the cost of jobs that take `hours` each, assuming one instance for each job."""
    prices = read_yaml(Path(__file__).with_name("prices.yaml")).data
    limit = aws.time_limit_s / 3600
    hours = [limit if math.isinf(each) else each for each in hours]
    expected = sum(hours)
    maximum = sum(math.ceil(each / limit) for each in hours) * limit
    lines = [
        f"Projected at {speed:,.0f} steps/s: {expected:,.1f} instance-hours, "
        f"or {maximum:,.1f} if every job runs until its time limit."
    ]
    if price := aws.price_per_hour or prices.get(aws.instance):
        table = f"the on-demand price table of {prices['entered']}"
        lines.append(
            f"That costs ${expected * price:,.2f}, or ${maximum * price:,.2f}, at ${price:g} an "
            f"hour for a {aws.instance} (from {'aws.yaml' if aws.price_per_hour else table}). "
            "Spot instances are cheaper. Retries, start-up and storage cost extra."
        )
    else:
        lines.append(f"No price is known for a {aws.instance}. Set price_per_hour for an estimate.")
    if (rounds := math.ceil(max(hours) / limit)) > 1:
        lines.append(
            format_note(f"a run takes longer than time_limit_s, so submit {rounds} times.")
        )
    return "\n".join(lines)

"""`aws.yaml`: where a sweep's jobs run, what each gets, and what that may cost."""

import math
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from evaluator.documents.parser import read_yaml
from evaluator.documents.settings import Settings
from procgen_kit.sweeps.storage import S3_URL

_SECRET = re.compile(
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
    def _in_s3(cls, url: str) -> str:
        if not S3_URL.fullmatch(url):
            raise ValueError(f"storage should be s3://bucket/prefix, not {url!r}.")
        return url.rstrip("/")

    @field_validator("secrets", mode="before")
    @classmethod
    def _by_reference(cls, given: Any) -> Any:
        """No message here may show a value: it could be the secret itself."""
        if not isinstance(given := given or {}, dict):
            raise ValueError("secrets should hold `VARIABLE: arn` lines.")
        for name, reference in given.items():
            if not re.fullmatch(r"(?!AWS_BATCH)[A-Za-z_]\w*", str(name)):
                raise ValueError("a secret's name should be a variable's, such as WANDB_API_KEY.")
            if not _SECRET.fullmatch(str(reference)):
                raise ValueError(
                    f"secrets.{name} should be the ARN of a secret in Secrets Manager or Parameter "
                    "Store, and never the secret itself. Move it there, out of this file."
                )
        return given


def describe_cost(aws: AwsSettings, hours: list[float], speed: float) -> str:
    """`hours` has each job's projection. A job is taken to have an instance to itself."""
    prices = read_yaml(Path(__file__).with_name("prices.yaml")).data
    price, limit = aws.price_per_hour or prices.get(aws.instance), aws.time_limit_s / 3600
    hours = [limit if math.isinf(each) else each for each in hours]
    likely, most = sum(hours), sum(math.ceil(each / limit) for each in hours) * limit
    lines = [
        f"Projected at {speed:,.0f} steps/s: {likely:,.1f} instance-hours; "
        f"{most:,.1f} if every job meets its time limit."
    ]
    if price:
        source = (
            "aws.yaml"
            if aws.price_per_hour
            else f"the on-demand price table of {prices['entered']}"
        )
        lines.append(
            f"That is ${likely * price:,.2f}, or ${most * price:,.2f}, at ${price:g} an hour for a "
            f"{aws.instance} (from {source}). Spot is cheaper; "
            "retries, start-up and storage are extra."
        )
    else:
        lines.append(f"There is no price for a {aws.instance}: set price_per_hour for an estimate.")
    if (rounds := math.ceil(max(hours) / limit)) > 1:
        lines.append(
            f"Note: that is {rounds} submissions, since time_limit_s ends a job each time."
        )
    return "\n".join(lines)

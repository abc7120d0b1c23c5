"""The base class of all typed, frozen settings."""

from collections.abc import Iterable
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator, model_validator

from evaluator.documents.errors import suggestion


def fold_case(key: object) -> str:
    """Normalise a key for comparison, so that `LR` matches `lr` and `lambda_` matches `lambda`."""
    return str(key).lower().rstrip("_")


def one_of(kind: str, name: object, valid: Iterable[str]) -> str:
    """Return the entry of `valid` that matches `name` ignoring case, or raise `ValueError`."""
    valid = list(valid)
    for option in valid:
        if fold_case(option) == fold_case(name).strip():
            return option
    raise ValueError(f"no {kind} named {name!r}. {suggestion(name, valid)}")


class Settings(BaseModel):
    """Validated once, then frozen. Keys are case-insensitive, and unknown keys are rejected."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        serialize_by_alias=True,
        protected_namespaces=(),
    )

    @classmethod
    def key_names(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @model_validator(mode="before")
    @classmethod
    def _normalise_keys(cls, given: Any) -> Any:
        if given is None:  # A YAML section with no keys parses as None.
            return {}
        if not isinstance(given, dict):
            return given
        spellings = {fold_case(key): key for key in cls.key_names()}
        normalised: dict[str, Any] = {}
        for key, value in given.items():
            name = spellings.get(fold_case(key), str(key))
            if normalised.setdefault(name, value) not in (value,):
                raise ValueError(f"{name!r} is set twice, once as {key!r}. Remove one of them.")
        return normalised

    @field_validator("*", mode="before")
    @classmethod
    def _reject_bool_for_number(cls, value: Any, info: ValidationInfo) -> Any:
        # Without this check, pydantic would read `grad_clip: true` as 1.0.
        if isinstance(value, bool) and info.field_name:
            annotation = cls.model_fields[info.field_name].annotation
            if _accepts(annotation, (int, float)) and not _accepts(annotation, (bool,)):
                raise ValueError(f"{info.field_name} should be a number, not {str(value).lower()}.")
        return value


def _accepts(annotation: Any, types: tuple[type, ...]) -> bool:
    return annotation in types or any(_accepts(part, types) for part in get_args(annotation))

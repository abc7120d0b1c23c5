"""The base of every typed, frozen group of settings."""

from collections.abc import Iterable
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator, model_validator

from evaluator.documents.errors import suggestion


def fold_case(key: object) -> str:
    """The spelling by which keys are compared: `LR` is `lr`, and `lambda_` is `lambda`."""
    return str(key).lower().rstrip("_")


def one_of(kind: str, name: object, valid: Iterable[str]) -> str:
    """The valid name that `name` spells, in any letter case."""
    valid = list(valid)
    for option in valid:
        if fold_case(option) == fold_case(name).strip():
            return option
    raise ValueError(f"no {kind} named {name!r}. {suggestion(name, valid)}")


class Settings(BaseModel):
    """Checked once, then frozen. Keys match in any letter case, and unknown ones are refused."""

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
    def _respell_keys(cls, given: Any) -> Any:
        if given is None:  # A heading with nothing beneath it.
            return {}
        if not isinstance(given, dict):
            return given
        spellings = {fold_case(key): key for key in cls.key_names()}
        respelt: dict[str, Any] = {}
        for key, value in given.items():
            name = spellings.get(fold_case(key), str(key))
            if respelt.setdefault(name, value) not in (value,):
                raise ValueError(f"{name!r} is set twice, once as {key!r}. Keep one.")
        return respelt

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_switch_for_number(cls, value: Any, info: ValidationInfo) -> Any:
        # pydantic would read `grad_clip: true` as 1.0.
        if isinstance(value, bool) and info.field_name:
            wanted = cls.model_fields[info.field_name].annotation
            if _admits(wanted, (int, float)) and not _admits(wanted, (bool,)):
                raise ValueError(f"{info.field_name} should be a number, not {str(value).lower()}.")
        return value


def _admits(annotation: Any, types: tuple[type, ...]) -> bool:
    return annotation in types or any(_admits(part, types) for part in get_args(annotation))

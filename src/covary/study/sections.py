"""The base class and field types of the sections of a study file."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from covary.core.formatting import suggest_name


def as_list(value: object) -> object:
    items = value if isinstance(value, list) else [value]
    return [str(item) if type(item) in (int, float, bool) else item for item in items]


Names = Annotated[list[str], BeforeValidator(as_list)]
"""A list of names, or a single name."""
CountOrZero = Annotated[int, Field(strict=True, ge=0)]
Count = Annotated[int, Field(strict=True, ge=1)]


class Section(BaseModel):
    """A table of the study file. A misspelt key is an error, never a setting that is ignored."""

    model_config = ConfigDict(extra="forbid")
    top_level_keys: ClassVar[set[str]] = set()
    """The top-level keys of the study file."""

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, raw_value: Any) -> Any:
        for key in raw_value if isinstance(raw_value, dict) else ():
            if key not in cls.model_fields and key in cls.top_level_keys:
                raise ValueError(f"{key!r} belongs at the top of the file, above every [section].")
            if key not in cls.model_fields:
                raise ValueError(
                    f"there is no setting {key!r}. {suggest_name(key, cls.model_fields)}"
                )
        return raw_value

"""Format the setting that resolves an ambiguity, as Python or as study-file and CLI syntax."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from covary.core.context_variables import set_context_variable

_uses_python_syntax: ContextVar[bool] = ContextVar("uses_python_syntax", default=False)


@contextmanager
def use_python_hints() -> Iterator[None]:
    """Format hints as arguments of `read_table` instead of study-file lines."""
    with set_context_variable(_uses_python_syntax, True):
        yield


def _format_toml_value(value: object) -> str:
    if isinstance(value, dict):
        return (
            "{ "
            + ", ".join(
                f"{_format_toml_value(k)} = {_format_toml_value(v)}" for k, v in value.items()
            )
            + " }"
        )
    return json.dumps(value, ensure_ascii=False)


def _format_cli_option(key: str, value: object) -> str:
    if isinstance(value, bool):
        return f"--{key}={str(value).lower()}"
    if isinstance(value, dict):
        value = ",".join(f"{k}={v}" for k, v in value.items())
    text = ",".join(value) if isinstance(value, list) else str(value)
    if key == "id" and isinstance(value, list) and len(value) == 1:
        text += ","
    return f"--{key.replace('_', '-')}={shlex.quote(text)}"


def format_setting_hint(key: str, value: object, location: str = "under [input]") -> str:
    """Return the final clause of a sentence that tells the user to set `key` to `value`."""
    if _uses_python_syntax.get():
        return f"pass {key}={value!r} to read_table."
    toml_value, cli_option = _format_toml_value(value), _format_cli_option(key, value)
    return f"put\n  {key} = {toml_value}\n{location} (or use {cli_option})."

"""Parse command-line arguments into the sections of a study."""

import re
from collections.abc import Sequence
from pathlib import Path
from string import ascii_lowercase
from typing import Any, Literal

from covary.core.errors import InputError

_SOURCE_PATTERN = re.compile(
    r"(?:(?P<name>[\w-]+)=)?(?P<files>(?:[A-Za-z]:[\\/])?.+?)(?::(?P<columns>.*))?"
)


def split_items(values: Sequence[str]) -> list[str]:
    """Return the items of an option that may be repeated or comma-separated."""
    return [item.strip() for value in values for item in value.split(",") if item.strip()]


def split_cell_values(values: Sequence[str]) -> list[str]:
    """Split `values` at commas, except where a space follows the comma."""
    return [item.strip() for value in values for item in re.split(r",(?! )", value) if item.strip()]


def parse_source(spec: str) -> tuple[str | None, dict[str, Any]]:
    """Parse [NAME=]FILE[,FILE...][:COLUMN,...] into its name, if any, and its study section."""
    if Path(spec).is_file():
        return None, {"files": [spec]}
    if not (match := _SOURCE_PATTERN.fullmatch(spec)):
        raise InputError(f"Expected FILE or FILE:COLUMN,COLUMN, but got {spec!r}.")
    # A path can contain = and :, so the first parse whose files exist is used.
    parses = [(match["name"], match["files"], match["columns"])]
    for name in dict.fromkeys([match["name"], None]):
        text = spec.removeprefix(f"{name}=") if name else spec
        colons = [colon.start() for colon in re.finditer(":", text)]
        parses += [*((name, text[:end], text[end + 1 :]) for end in colons), (name, text, None)]
    name, paths, columns = next(
        (parse for parse in parses if _are_existing_files(parse[1])), parses[0]
    )
    section = {} if columns is None else {"columns": split_items([columns])}
    return name, {"files": _split_paths(paths), **section}


def _split_paths(paths: str) -> list[str]:
    return [paths] if Path(paths).is_file() else split_items([paths])


def _are_existing_files(paths: str) -> bool:
    """Return whether each comma-separated path or pattern names a file."""
    from covary.io.files import list_input_files

    try:
        files = [file for path in _split_paths(paths) for file in list_input_files(path)]
    except InputError:
        return False
    return bool(files) and all(file.is_file() for file in files)


def parse_id_columns(text: str | None) -> str | list[str] | None:
    """Return the --id option as one column name, or as a list if it contains a comma."""
    return split_cell_values([text]) if text and re.search(",(?! )", text) else text


def _derive_view_name(file: str) -> str:
    """Return the sheet or variable name in `file`, or else the file name without its suffixes."""
    name = Path(file).name
    if set(file) & set("*?"):
        return "scans"
    return (
        name.rpartition("#")[2]
        if re.search(r"\.\w+#.", name)
        else Path(name.removesuffix(".gz")).stem
    )


def parse_views(specs: Sequence[str], exclude: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return the view sections by name. An unnamed view is named after its first file."""
    sections: dict[str, dict[str, Any]] = {}
    for spec in specs:
        name, section = parse_source(spec)
        name = name or _derive_view_name(next(iter(section["files"]), "view"))
        candidates = [
            name,
            *(f"{name}_{suffix}" for suffix in [*ascii_lowercase[1:], len(sections) + 1]),
        ]
        name = next(candidate for candidate in candidates if candidate not in sections)
        sections[name] = section | {"exclude": split_items(exclude)}
    return sections


def apply_image_options(
    sections: list[dict[str, Any]], connectivity: bool, options: dict[str, str | None]
) -> list[dict[str, Any]]:
    """Add `options` to the sections of image views in place, and return the other sections."""
    from covary.io.images.frames import is_image
    from covary.study.data_sections import IMAGE_LIST_KEYS

    sections[0]["connectivity"], table_sections = connectivity, []
    image_options: dict[str, Any] = {name: setting for name, setting in options.items() if setting}
    image_options |= {
        name: parse_source(image_options[name])[1]["files"]
        for name in IMAGE_LIST_KEYS
        if name in image_options
    }
    for section in sections:
        if section.get("connectivity") or any(map(is_image, section["files"])):
            section |= image_options | {"exclude": []}
        else:
            table_sections.append(section)
    if image_options and len(table_sections) == len(sections):
        raise InputError(
            f"--{next(iter(image_options)).replace('_', '-')} requires a view of images."
        )
    return table_sections


def parse_scalar(text: str) -> int | float | str:
    """Return `text` as an int or a float if possible, and otherwise unchanged."""
    for number_type in (int, float):
        try:
            return number_type(text)
        except ValueError:
            continue
    return text


def parse_numbers(text: str | None) -> Any:
    """Return None, one number, or a list if `text` has several comma-separated numbers."""
    values = [parse_scalar(item) for item in split_items([text or ""])]
    return values if len(values) > 1 else next(iter(values), None)


def parse_assignments(option: str, items: Sequence[str]) -> dict[str, int | float | str]:
    """Parse NAME=VALUE items into a dict. `option` is used in the error message."""
    if invalid_items := [item for item in items if "=" not in item]:
        raise InputError(f"{option} takes NAME=VALUE, but got {invalid_items[0]!r}.")
    return {item.rpartition("=")[0]: parse_scalar(item.rpartition("=")[2]) for item in items}


def parse_conditions(items: Sequence[str]) -> dict[str, list[str]]:
    """Parse COLUMN=VALUE items into the accepted values of each column."""
    values_by_column: dict[str, list[str]] = {}
    for item in items:
        name, separator, accepted_value = item.partition("=")
        if not separator:
            raise InputError(f"--where takes COLUMN=VALUE, but got {item!r}.")
        values_by_column.setdefault(name.strip(), []).append(accepted_value.strip())
    return values_by_column


def parse_per_view(option: str, text: str | None) -> Any:
    """Parse one value for all views, or VIEW=VALUE,VIEW=VALUE into a dict by view name."""
    if text is None:
        return None
    return parse_assignments(option, split_items([text])) if "=" in text else parse_scalar(text)


def parse_tunable_parameter(name: str, text: str | None, view_names: list[str]) -> dict[str, Any]:
    """Return the [model] settings for `name`. A list of values becomes a grid for each view."""
    if text and "=" not in text and isinstance(values := parse_numbers(text), list):
        return {"tune": {"grid": {name: dict.fromkeys(view_names, values)}}}
    return {name: parse_per_view(f"--{name.replace('_', '-')}", text)}


def parse_contrasts(specs: list[str]) -> dict[str, dict[str, Any]]:
    """Parse each NAME:CELL=VALUE,CELL=VALUE into the coefficients of a contrast by cell."""
    contrasts = {}
    for spec in specs:
        name, separator, assignments = spec.partition(":")
        pairs = [item.rpartition("=") for item in assignments.split(",")]
        if not separator or name in contrasts or not all(cell for cell, _, _ in pairs):
            raise InputError(
                f"--contrast takes NAME:CELL=VALUE,CELL=VALUE with a distinct NAME, not {spec!r}."
            )
        contrasts[name] = {cell.strip(): parse_scalar(value.strip()) for cell, _, value in pairs}
    return contrasts


def parse_coordinates(
    files: str | None, mesh: str | None, atlas_names: str | None, is_disabled: bool
) -> dict[str, Any] | Literal[False] | None:
    """Return the study's `coordinates` setting from the options of that name."""
    if files and is_disabled:
        raise InputError("--coordinates and --no-coordinates exclude each other.")
    if not files and (mesh or atlas_names):
        raise InputError("--coordinates-mesh and --coordinates-names require --coordinates.")
    if not files:
        return False if is_disabled else None
    meshes = split_items([mesh]) if mesh else None
    return {"files": split_items([files]), "mesh": meshes, "atlas_names": atlas_names}

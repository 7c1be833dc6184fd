"""Find the metadata files that apply to a data file under BIDS's inheritance principle."""

import json
import os
import re
from pathlib import Path
from typing import Any

from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.core.validation import import_optional
from covary.io.tables.decoding import read_text

_BIDS_NAME = re.compile(r"([a-z]+-[A-Za-z0-9+]+_)*[A-Za-z0-9]+\.[a-z.]+")
_SPM_PREFIX = re.compile(r"^[a-z0-9_]+(?=sub-)")
_INDEX_ENTITIES = ("run", "echo", "flip", "inv", "split", "chunk")


def parse_entities(name: str) -> dict[str, str]:
    """Return the entities of a file name, after any prefix from SPM. `run-01` equals `run-1`."""
    if "-" not in name:
        return {}
    bids = import_optional("nilearn.interfaces.bids", "images", "To read BIDS files")
    entities = bids.parse_bids_filename(_SPM_PREFIX.sub("", name) + ".")["entities"]
    return {
        key: str(int(label)) if key in _INDEX_ENTITIES and label.isdecimal() else label
        for key, label in entities.items()
        if label
    }


def _list_levels(path: Path) -> list[Path]:
    """Return the directories from the dataset's root down to that of `path`."""
    # Symlinks are not resolved, because DataLad's symlinks point outside the hierarchy.
    parents = list(Path(os.path.abspath(path)).parents)  # noqa: PTH100
    roots = [parent for parent in parents if (parent / "dataset_description.json").is_file()]
    roots += [parent.parent for parent in parents[:3] if parent.name.startswith("sub-")]
    return parents[parents.index(roots[0]) :: -1] if roots else parents[:1]


def find_inherited_files(path: Path, name_suffix: str, adjacent_name: str) -> list[Path]:
    """Return the files such as `*_bold.json` that apply to `path`, the most specific last.

    `name_suffix` includes the extension. `adjacent_name` applies even if it is not a BIDS name.
    """
    entities, files = parse_entities(path.name), []
    levels = _list_levels(path)
    for directory in levels:
        if directory == levels[-1] and (adjacent_file := directory / adjacent_name).is_file():
            exact_matches = [adjacent_file]
        else:
            exact_matches = []
        candidates = {
            file: parse_entities(file.name).items()
            for file in sorted(directory.glob(f"*{name_suffix}"))
            if entities
            and f"_{file.name}".endswith(f"_{name_suffix}")
            and file not in exact_matches
            if _BIDS_NAME.fullmatch(file.name)
        }
        applicable = [file for file, items in candidates.items() if items <= entities.items()]
        applicable.sort(key=lambda file: len(candidates[file]))
        is_ambiguous = any(not candidates[f] < candidates[applicable[-1]] for f in applicable[:-1])
        if is_ambiguous and not exact_matches:
            raise InputError(
                f"{format_list(file.name for file in applicable)} in {directory} all apply to "
                f"{path.name}, but BIDS allows one in each directory. Remove or rename the others."
            )
        files += applicable + exact_matches
    return files


def find_sidecars(path: Path) -> list[Path]:
    """Return the JSON files that apply to an image, the most specific last."""
    adjacent_name = Path(path.name.removesuffix(".gz")).with_suffix(".json").name
    return find_inherited_files(path, adjacent_name.rpartition("_")[2], adjacent_name)


def read_sidecar(path: Path) -> dict[str, Any]:
    """Return the fields of a JSON file, without those that are null."""
    try:
        fields = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise InputError(f"{path} must hold a JSON object, but holds a {type(fields).__name__}.")
    return {key: value for key, value in fields.items() if value is not None}

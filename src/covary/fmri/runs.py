"""Open the runs, and pair each with its events and confounds."""

import os
import re
from pathlib import Path
from typing import Any

from covary.core.errors import InputError
from covary.io.bids import find_inherited_files, parse_entities
from covary.io.files import expand_sources, is_path
from covary.io.images.alignment import align_frames
from covary.io.images.formats.brain_images import open_image
from covary.io.images.frames import Frames

_ACQUISITION_ENTITIES = ("sub", "ses", "task", "acq", "ce", "dir", "run")
_RUN_IN_NAME = re.compile(r"run[-_]?(\d+)", re.IGNORECASE)
_RUN_IN_DIRECTORY = re.compile(r"(?<![a-z])run[-_]?(\d+)", re.IGNORECASE)
_VERSION_MARKER = re.compile(
    r"(?<![a-z0-9])(echo[-_]?\d+|part-(mag|phase|real|imag)|(rec|space|res|desc)-[a-z0-9+]+)"
    r"|(?<=_)(e\d\d?|ph|real|imaginary)(?![a-z0-9-])|(?<=/)[a-z0-9]+(?=sub-[^/]*$)|\.gz$",
    re.IGNORECASE,
)
"""The name parts that differ within one acquisition, such as `_e2_ph` or SPM's prefixes."""


def list_runs(sources: Any) -> list[Any]:
    """Return one source for each run. The files of a pattern are sorted by their numbers."""

    def split_numbers(name: Any) -> list[Any]:
        return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]

    return [
        run
        for source in (sources if isinstance(sources, list | tuple) else [sources])
        for run in (
            sorted(expand_sources(source), key=split_numbers) if is_path(source) else [source]
        )
    ]


def _get_absolute_path(path: Any) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100  # `resolve` would follow DataLad's links


def _get_acquisition(path: Path, root_length: int) -> dict[str, str]:
    """Return the entities that identify a run, from its name and its directories below the root."""
    entities: dict[str, str] = {}
    for part in path.parts[root_length:]:
        entities |= parse_entities(f"{part.partition('.')[0]}_suffix")
        if match := (_RUN_IN_NAME if part == path.name else _RUN_IN_DIRECTORY).search(part):
            entities["run"] = match[1]
    return {key: entities[key].lstrip("0") for key in _ACQUISITION_ENTITIES if key in entities}


def _check_pairing(pairs: list[tuple[Path, Path]], role: str) -> None:
    """Raise InputError if a file is named after another run, or is in another run's directory."""
    image_directories, source_directories = ({pair[i].parent for pair in pairs} for i in (0, 1))
    for image, source in pairs:
        root_length = len(Path(os.path.commonpath([image.parent, source.parent])).parts)
        expected, actual = (_get_acquisition(path, root_length) for path in (image, source))
        conflicts = [key for key in expected if actual.get(key, expected[key]) != expected[key]]
        if image_directories == source_directories and image.parent != source.parent:
            conflicts.append("directory")
        if conflicts:
            raise InputError(
                f"The {role} {source} would go with another run, {image}: they differ in "
                f"{conflicts[0]!r}. List the files in the order of the runs."
            )


def pair_with_runs(sources: Any, images: list[Any], role: str) -> list[Any]:
    """Return one of `sources` for each of `images`, in the same order."""
    sources = list_runs(sources)
    if len(sources) != len(images):
        raise InputError(
            f"There are {len(images)} runs, but {role} for {len(sources)}. Give one for each run, "
            "in the same order; repeat any that serves several."
        )
    pairs = [
        (_get_absolute_path(image), _get_absolute_path(source))
        for image, source in zip(images, sources, strict=True)
        if is_path(image) and is_path(source)
    ]
    is_shared = len(pairs) == len(images) > 1 and len({source for _, source in pairs}) == 1
    if not is_shared:
        _check_pairing(pairs, role)
    return sources


def find_events(image: Any) -> Path:
    """Return the most specific BIDS events file that applies to a BOLD file."""
    name = Path(image).name if is_path(image) else ""
    stem, suffix, _ = f"_{name}".rpartition("_bold")
    adjacent_name = f"{stem}_events.tsv".removeprefix("_")
    if suffix and (files := find_inherited_files(Path(image), "events.tsv", adjacent_name)):
        return files[-1]
    raise InputError(
        f"Give the events or a design matrix: no _events.tsv applies to {name or 'an image'}."
    )


def _remove_version_markers(path: Path) -> str:
    """Return `path` without version markers. The run number in `desc-run2` is retained."""
    name = _VERSION_MARKER.sub(
        lambda marker: "".join(f"run{int(run)}" for run in _RUN_IN_NAME.findall(marker[0])),
        _get_absolute_path(path).as_posix(),
    )
    return re.sub(r"_+(?=[_./])|(?<=/)_+", "", name)


def _check_independence(paths: list[Path]) -> None:
    """Raise InputError for two files of one acquisition, whose noise would count as an effect."""
    targets = [path.resolve() for path in paths]
    if repeated := [target for target in targets if targets.count(target) > 1]:
        raise InputError(f"{repeated[0]} is given twice, and its noise would count as an effect.")
    path_by_acquisition: dict[str, Path] = {}
    for path in paths:
        earlier = path_by_acquisition.setdefault(_remove_version_markers(path), path)
        if earlier != path:
            raise InputError(
                f"{earlier} and {path} are echoes, parts or versions of one run, and their shared "
                "noise would count as an effect. Give one file for each run, such as the "
                "combination of its echoes."
            )


def open_runs(images: list[Any]) -> list[Frames]:
    """Return the runs on the first one's grid."""
    if not images:
        raise InputError("No BOLD image was given.")
    _check_independence([Path(image) for image in images if is_path(image)])
    first, *others = map(open_image, images)
    runs = [first, *(align_frames(run, first.grid) for run in others)]
    for run in runs:
        if run.grid.kind != "volume" or run.frame_count < 2:
            raise InputError(f"{run.name} is no series of volumes. Give each run as one 4-D image.")
        first.grid.check_alignment(run.grid, first.name, run.name)
    return runs

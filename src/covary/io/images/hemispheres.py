"""Find the hemisphere in the path of a surface file."""

import re
from pathlib import Path

_START = r"(?<![^._-])" + "".join(
    f"(?<!{entity}-)" for entity in ("sub", "ses", "task", "acq", "dir", "cond", "contrast")
)
_MARKERS = [
    re.compile(rf"{_START}{marker}(?:[._-]|$)", re.IGNORECASE)
    for marker in ("hemi-(lh?|rh?|left|right)", "([lr]h)", "([lr])", "(left|right)")
]
"""In order of precedence, because `left` may also name a contrast, as in `left_hand_hemi-R`."""
_EXPLICIT_MARKER_COUNT = 2


def _find_marker(name: str, markers: list[re.Pattern[str]]) -> re.Match[str] | None:
    """Return the first kind of marker that names exactly one side."""
    for marker in markers:
        matches = list(marker.finditer(name))
        if len({match[1][0].lower() for match in matches}) == 1:
            return matches[0]
    return None


def get_hemisphere(path: Path) -> str:
    """Return "left" or "right" if the file's name or its directory states it, and else ""."""
    for markers in (_MARKERS[:_EXPLICIT_MARKER_COUNT], _MARKERS[_EXPLICIT_MARKER_COUNT:]):
        for name in (path.name, path.parent.name):
            if match := _find_marker(name, markers):
                return "left" if match[1][0] in "lL" else "right"
    return ""


def strip_hemisphere(name: str) -> str:
    """Return the name of a file or directory without its hemisphere marker."""
    match = _find_marker(name, _MARKERS)
    return name if match is None else match.re.sub("", name)

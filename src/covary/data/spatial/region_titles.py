"""Spell the names of brain regions and their measures for readers."""

import re
from functools import lru_cache

from covary.data.spatial.region_names import parse_region_name

_MEASURE_TITLES = {
    word: title
    for title, words in {
        "thickness": "thick thickness thickavg thk ct mean_thickness",
        "surface area": "area surfavg sa surfarea surfacearea surface_area",
        "volume": "vol volume grayvol gmv",
    }.items()
    for word in words.split()
}
_REGION_TITLES = {
    "bankssts": "banks of the STS",
    "VentralDC": "ventral diencephalon",
    "Inf-Lat-Vent": "inferior lateral ventricle",
    "Accumbens-area": "accumbens",
    "frontalpole": "frontal pole",
    "temporalpole": "temporal pole",
}
_LEADING_WORD = re.compile(
    "(caudal|rostral|anterior|posterior|middle|inferior|superior|lateral|medial|isthmus|pars"
    "|transverse)"
)
_SIDE_TITLES = {"L": "Left", "R": "Right"}


def format_measure(measure: str) -> str:
    """Return the `measure` of a `RegionName` in words, such as "surface area" for "surfavg"."""
    return _MEASURE_TITLES.get(measure, measure.replace("_", " "))


@lru_cache(maxsize=2**18)  # a run asks for the title of every feature several times
def format_region_title(column: str) -> str | None:
    """Return a title for a column that names a region and its hemisphere, and else None.

    The names of Schaefer's and Glasser's regions are already those that papers use.

    Examples
    --------
    >>> format_region_title("L_caudalmiddlefrontal_thickavg")
    'Left caudal middle frontal thickness'
    >>> format_region_title("smri_vol_scs_hpusrh"), format_region_title("insula")
    ('Right hippocampus volume', None)
    """
    name = parse_region_name(column)
    if name is None or name.hemisphere is None or name.atlas in ("schaefer", "glasser"):
        return None
    if name.region in _REGION_TITLES or name.atlas == "destrieux":
        region = _REGION_TITLES.get(name.region, name.region)
    elif name.atlas == "aseg":
        region = name.region.replace("-", " ").lower()
    else:
        region = _LEADING_WORD.sub(r"\1 ", name.region)
    words = (_SIDE_TITLES[name.hemisphere], region, format_measure(name.measure))
    # A table can have both atlases, whose regions have the same names.
    return " ".join(filter(None, words)) + " (DKT)" * (name.atlas == "dkt")

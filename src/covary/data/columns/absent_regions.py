"""Detect the zeros that FreeSurfer writes for a region that it did not measure."""

import re

import numpy as np
from numpy.typing import NDArray

CORTICAL_REGION = (
    r"bankssts|\w*cingulate|\w*frontal|\w*cuneus|entorhinal|fusiform|\w*parietal|\w*temporal"
    r"|lateraloccipital|lingual|parahippocampal|\w+central|pars\w+|pericalcarine|supramarginal"
    r"|\w+pole|insula|(?:G|S|G&S|Pole|Lat_Fis)[_-][\w&-]+"
)
"""The region names of the Desikan-Killiany and Destrieux atlases."""
SUBCORTICAL_REGION = (
    r"(?:Left|Right)[-._](?:Thalamus|Caudate|Putamen|Pallidum|Hippocampus|Amygdala|Accumbens"
    r"|VentralDC|Cerebellum|Lateral.Ventricle)[\w.-]*|Brain.Stem"
)
"""The structures that every brain has. A vessel or the fifth ventricle can have volume 0."""

_POSITIVE_MEASURE = "thickness|thicknessstd|area|volume|meancurv"
_APARC_TABLE = re.compile(rf"[lr]h\.\S+\.({_POSITIVE_MEASURE})", re.IGNORECASE)
_APARC_COLUMN = re.compile(rf"[lr]h_\S+_({_POSITIVE_MEASURE})|{CORTICAL_REGION}", re.IGNORECASE)
_ASEG_TABLE = re.compile(r"measure:(volume|mean)", re.IGNORECASE)
_ASEG_COLUMN = re.compile(
    rf"{SUBCORTICAL_REGION}|(wm|ctx)-[lr]h-\w+|(3rd|4th)-Ventricle"
    r"|\w*(IntraCranial|BrainSeg|Gray|Cortex|CerebralWhiteMatter|SupraTentorial)Vol(NotVent)?",
    re.IGNORECASE,
)
_FREESURFER_COLUMN = re.compile(
    rf"[lr]h[_.](\S+[_.]thickness|({CORTICAL_REGION})[_.]({_POSITIVE_MEASURE}))"
    rf"|[lr]_\w+_(thickavg|surfavg)|smri_(thick|area|vol)_cdk_\w+|{SUBCORTICAL_REGION}"
    r"|eTIV|\w*IntraCranialVol|[lr](thal|caud|put|pal|hippo|amyg|accumb)|ST\d+(TA|CV|SA)"
    r"|smri_vol_scs_(hpus|amygdala|putamen|caudate|pallidum)[lr]h",
    re.IGNORECASE,
)
_MIN_CONSTANT_ROW_COUNT = 10


def count_absent_regions(values: NDArray[np.float64], name: str, id_name: str) -> int:
    """Return the number of zeros in column `name` if they are not measurements, and else 0.

    `id_name` is the table's first heading, such as "lh.aparc.thickness". In other tables both the
    column's name and its values must be those of an anatomical measure, because a lesion load or
    a change in thickness can be 0.
    """
    name = name.replace(" ", "_")
    is_aseg_column = _ASEG_TABLE.fullmatch(id_name) and _ASEG_COLUMN.fullmatch(name)
    # Users append columns such as a diagnosis to FreeSurfer's tables.
    is_aparc_column = _APARC_TABLE.fullmatch(id_name) and _APARC_COLUMN.fullmatch(name)
    if not (is_aseg_column or is_aparc_column or _FREESURFER_COLUMN.fullmatch(name)):
        return 0
    zero_count, sizes = int(np.sum(values == 0)), values[values > 0]
    if not zero_count or np.any(values < 0):
        return 0
    if is_aseg_column or is_aparc_column:
        # A region that nobody has is a constant column, and must not exclude every subject.
        return zero_count if len(sizes) or len(values) < _MIN_CONSTANT_ROW_COUNT else 0
    is_anatomical = len(sizes) >= zero_count and np.quantile(sizes, 0.1) > 0.4 * np.median(sizes)
    return zero_count if is_anatomical else 0

"""Annotated types, with help texts, of the options that several commands share."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

StudyFile = Annotated[Path, Parameter(help="The study file, in TOML.")]
OutputDirectory = Annotated[Path, Parameter(help="The output directory.")]
SeedOverride = Annotated[int | None, Parameter(help="Use this seed instead of the study's.")]
CountOverride = Annotated[int | None, Parameter(help="Use this number instead of the study's.")]
SubjectData = Annotated[
    bool, Parameter(help="Save the exact model, which can contain subject-level data.")
]

"""Write the outputs of a command: the report, figures, tables, study file and run record."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from covary.core.errors import InputError
from covary.io.writing import encode_csv
from covary.report.manuscript.document import METHODS_FILE_NAME, REFERENCES_FILE_NAME
from covary.report.manuscript.provenance import get_versions
from covary.report.page import Report, ReportMetadata
from covary.study.loading.reader import StudyData
from covary.study.schema import Study
from covary.workflows.output_directory import OutputDirectory, compute_checksum

MAX_LISTED_FEATURE_COUNT = 10_000
"""Images with more features than this have maps, and no rows in features.csv."""
CSV_PATH_TEMPLATE, SVG_PATH_TEMPLATE = "{}.csv", "figures/{}.svg"
_REPORT_FILE_NAME = "report.html"
_COMMON_FILE_NAMES = (_REPORT_FILE_NAME, METHODS_FILE_NAME, REFERENCES_FILE_NAME)
"""Every command writes these, so a conflict with them is raised before any computation."""


class OutputWriter:
    """Writes a run's outputs. Create it first, so that an unusable directory fails before the
    run. `known_names` are the further files that the run is certain to write.
    """

    def __init__(
        self,
        command: str,
        output_directory: Path,
        inputs: Sequence[Path],
        study_file: Path | None = None,
        known_names: Sequence[str] = (),
    ) -> None:
        self._directory = OutputDirectory(
            output_directory, inputs, study_file, command, [*_COMMON_FILE_NAMES, *known_names]
        )
        # Compute the checksums first, since an input may be edited during the run.
        self._input_checksums = {
            path.as_posix(): compute_checksum(path) for path in inputs if path.is_file()
        }

    def write_results(
        self,
        page: Report,
        tables: Mapping[str, pd.DataFrame],
        record: Mapping[str, Any],
        files: Mapping[str, bytes],
        study: Study | None = None,
    ) -> None:
        """Write the report, `tables`, `files`, the study file and run.json atomically.

        If they conflict with an existing file, write them to a new subdirectory and raise
        InputError, so that neither the file nor the results are lost.
        """
        files = {**_encode_result_files(page, tables), **files}
        record = {**record, "versions": get_versions(), "input_sha256": self._input_checksums}

        def write_files(directory: OutputDirectory) -> None:
            # The paths in a study file are relative to its directory.
            study_files = {"study.toml": study.to_toml(directory.path).encode()} if study else {}
            directory.replace_files({**files, **study_files}, record)

        try:
            write_files(self._directory)
        except InputError as error:
            write_files(fallback := self._directory.create_fallback())
            raise InputError(
                f"The results were saved in {fallback.path} instead of {self._directory.path}. "
                f"{error}"
            ) from None


class StudyOutputWriter:
    """An `OutputWriter` that also writes the study file, the exclusions and the missingness."""

    def __init__(
        self,
        command: str,
        study: Study,
        output_directory: Path,
        study_file: Path | None,
        extra_inputs: Sequence[Path] = (),
        known_names: Sequence[str] = (),
    ) -> None:
        self._study, inputs = study, [*extra_inputs, *study.list_input_files()]
        known_names = ["study.toml", "excluded.csv", *known_names]
        self._writer = OutputWriter(command, output_directory, inputs, study_file, known_names)

    def build_report_metadata(self, reading: StudyData) -> ReportMetadata:
        """Return the report's information about the study and its input files."""
        return build_study_metadata(self._study, reading)

    def write_results(
        self,
        reading: StudyData,
        page: Report,
        tables: Mapping[str, pd.DataFrame],
        record: Mapping[str, Any],
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        """Write all outputs atomically."""
        excluded = [
            (subject, reason)
            for reason, subjects in reading.excluded.items()
            for subject in subjects
        ]
        tables = {**tables, "excluded": pd.DataFrame(excluded, columns=["subject", "reason"])}
        tables |= (
            {"missing": reading.data.missingness()} if reading.data.has_missing_values() else {}
        )
        counts = {"n_subjects": len(reading.data), "n_excluded": reading.n_excluded}
        self._writer.write_results(page, tables, {**counts, **record}, files or {}, self._study)


def build_study_metadata(study: Study, reading: StudyData) -> ReportMetadata:
    """Return a report's information about `study` and the input files that `reading` came from."""
    input_descriptions = [*reading.file_descriptions, *reading.recoded]
    return ReportMetadata(
        study.title,
        study.note,
        reading.exclusions,
        reading.n_excluded,
        input_descriptions,
        versions=get_versions(),
        variables_by_table=reading.variables_by_table,
    )


def _encode_result_files(page: Report, tables: Mapping[str, pd.DataFrame]) -> dict[str, bytes]:
    """Return the contents of the report, methods, tables and figures by relative output path."""
    return {
        _REPORT_FILE_NAME: page.html.encode(),
        **page.manuscript.encode_files(),
        **{CSV_PATH_TEMPLATE.format(name): encode_csv(table) for name, table in tables.items()},
        **{SVG_PATH_TEMPLATE.format(name): svg for name, svg in page.figures.items()},
    }

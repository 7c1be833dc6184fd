"""The reasons for which rows of the input files are not analysed."""

from typing import NamedTuple


class ExclusionReason(NamedTuple):
    """A phrase about one table or variable, whose name a manuscript replaces by a display name."""

    template: str
    """The phrase, with `{}` for `name`."""
    name: str = ""
    contents_template: str | None = None
    """If `name` is a table, the phrase with `{}` for the variables that are read from it."""

    @property
    def text(self) -> str:
        """The phrase with the name in the files."""
        return self.template.format(self.name)

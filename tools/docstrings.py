"""Griffe extensions that adapt covary's docstrings for the API pages."""

import re

import griffe

_OTHER_PARAMETERS_NOTE = re.compile(r"\n\n(The other parameters .*(?:\n.+)*)")
_OTHER_PARAMETERS_ENTRY = re.compile(r"^([\w, ]+), and the others$", re.MULTILINE)
_PARAMETER_GROUP = re.compile(r"^\w+(, \w+)+(?=( : .*)?$)", re.MULTILINE)


class OtherParameters(griffe.Extension):
    """Prevents a note on "the other parameters" from being parsed as a parameter."""

    def on_instance(self, *, obj, **_):
        if not obj.docstring:
            return
        text = _OTHER_PARAMETERS_ENTRY.sub(r"\1, others", obj.docstring.value)
        before, heading, after = text.partition("\n\nParameters\n")
        if note := _OTHER_PARAMETERS_NOTE.search(after):
            text = before + note[0] + heading + after.replace(note[0], "")
        obj.docstring.value = text


class GroupedParameters(griffe.Extension):
    """Keeps "a, b" as one entry. If split, both would show the type and default of the first."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            text = obj.docstring.value
            obj.docstring.value = _PARAMETER_GROUP.sub(
                lambda names: names[0].replace(" ", "\xa0"), text
            )


class OmitPackageSummary(griffe.Extension):
    """Removes the package's docstring, which would otherwise be repeated in every section."""

    def on_package(self, *, pkg, **_):
        pkg.docstring = None


class ShadowedPlotFunctions(griffe.Extension):
    """Exposes a plot function that has the same name as its module, such as `plot.activation`."""

    def on_package(self, *, pkg, **_):
        plot = pkg["plot"]
        for name in plot.exports:
            if not plot[name].is_alias and plot[name].is_module:
                plot.members[name] = plot[name][name]

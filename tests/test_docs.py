"""The documentation's examples run as written, and it covers every page and public name.

Pages are discovered automatically. Python that cannot run here goes in a `py` block instead of a
`python` block.
"""

import re
import tomllib
from inspect import ismodule

import matplotlib.pyplot as plt
import pytest

import covary
from covary.cli.commands import app
from covary.study.model_builder import build_model
from covary.study.schema import Study
from tools.pages import CODE_FENCE, ROOT, parse_commands, read_code_blocks, run_page

DOC_PAGES = sorted(path.relative_to(ROOT).as_posix() for path in (ROOT / "docs").rglob("*.md"))
PAGES = ["README.md", *DOC_PAGES]
TUTORIAL = "docs/tutorial.md"


def has_replicable_mode(namespace):
    return namespace["analysis"].modes["verdict"][0] == "replicable"


def has_strong_correlation(namespace):
    return namespace["model"].correlations_[0] > 0.5


RESULT_CHECKS = {
    "README.md": has_replicable_mode,
    "docs/python.md": has_replicable_mode,
    "docs/nonlinear.md": has_strong_correlation,
    "docs/streaming.md": has_strong_correlation,
    "docs/time-series.md": has_strong_correlation,
    "docs/large-runs.md": has_strong_correlation,
    "docs/activation.md": lambda namespace: len(namespace["result"].to_frame()),
    "docs/signals.md": lambda namespace: len(namespace["coupling"].to_frame()),
}


def list_pages_with(language):
    return [page for page in PAGES if read_code_blocks(page, language)]


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    plt.switch_backend("agg")
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


def test_tutorial_output_matches_its_quoted_output(tmp_path):
    assert has_replicable_mode(run_page(TUTORIAL))
    assert (tmp_path / "results" / "report.html").exists()


@pytest.mark.parametrize("page", [page for page in list_pages_with("python") if page != TUTORIAL])
def test_python_blocks_run(page):
    namespace = {}
    for block in read_code_blocks(page, "python"):
        if "torch" in block.text:
            pytest.importorskip("torch")
        exec(compile(block.text, page, "exec"), namespace)
    assert page not in RESULT_CHECKS or RESULT_CHECKS[page](namespace)


@pytest.mark.parametrize("page", list_pages_with("toml"))
def test_study_files_are_valid(page):
    for block in read_code_blocks(page, "toml"):
        settings = tomllib.loads(block.text)
        settings.setdefault("views", {"brain": {"files": "a.csv"}, "other": {"files": "b.csv"}})
        study = Study.from_settings(settings, page)
        if "marker" not in settings:
            build_model(study).get_preprocessing().resolve_view_parameters(list(settings["views"]))


@pytest.mark.parametrize("page", list_pages_with("sh"))
def test_commands_parse(page):
    for block in read_code_blocks(page, "sh"):
        for program, *arguments in parse_commands(block):
            if program == "covary":
                app.parse_args(arguments, exit_on_error=False)


@pytest.mark.parametrize("page", PAGES)
def test_linked_files_exist(page):
    """The site's build checks anchors, but not the README, pictures or files outside docs/."""
    for target in re.findall(
        r'(?:\]\(|src=")(?!https?:)([^)#"]+)', CODE_FENCE.sub("", read_page(page))
    ):
        assert ((ROOT / page).parent / target).exists(), target


def test_every_page_is_in_the_navigation_and_readme():
    groups = tomllib.loads(read_page("zensical.toml"))["project"]["nav"]
    listed = [f"docs/{page}" for group in groups for pages in group.values() for page in pages]
    assert sorted(listed) == DOC_PAGES
    topics = {page for page in DOC_PAGES if not page.startswith(("docs/api/", "docs/index"))}
    assert topics == set(
        re.findall(r"^\| \[.+?\]\((.+?\.md)\)", read_page("README.md"), re.MULTILINE)
    )


def test_api_pages_list_every_public_name():
    text = "".join(read_page(page) for page in DOC_PAGES if page.startswith("docs/api/"))
    lists = re.findall(r"^::: covary\n(?: .*\n)*? +members: \[(.*)\]", text, re.MULTILINE)
    public = {name: getattr(covary, name) for name in covary.__all__}
    modules = {name for name, value in public.items() if ismodule(value)}
    assert "::: covary.LinearModel\n" in text
    assert {"LinearModel", *", ".join(lists).split(", ")} == set(public) - modules
    assert all(f"::: covary.{name}\n" in text for name in modules)

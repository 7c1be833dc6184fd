"""The cache of compiled templates."""

import pytest

from covary.report.page import ReportMetadata, render_template


def render_page(title):
    return render_template("base.html", {}, ReportMetadata(title), None, None, "", method="").html


@pytest.fixture
def expected(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return render_page("First title")


def test_cached_templates_render_the_same_page_and_store_no_values(expected, tmp_path, monkeypatch):
    monkeypatch.delattr("jinja2.Environment.compile")
    assert render_page("Second title") == expected.replace("First title", "Second title")
    assert not any(b"First title" in path.read_bytes() for path in tmp_path.rglob("*.cache"))


def test_unusable_cache_does_not_stop_a_report(expected, tmp_path, monkeypatch):
    paths = list(tmp_path.rglob("*.cache"))
    assert paths
    for path in paths:
        path.write_bytes(path.read_bytes()[:20])
    assert render_page("First title") == expected
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    assert render_page("First title") == expected

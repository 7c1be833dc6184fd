"""Files as spreadsheets and people write them give the values of the plain file."""

import numpy as np
import pandas as pd
import pytest

import covary
from covary.cli import main
from covary.io.columns.selection import select_names
from covary.io.images.formats.text_matrix import read_text_matrix
from covary.study.loading.reader import read_permutations

pytestmark = pytest.mark.filterwarnings("ignore::covary.CovaryWarning")

SCORES = np.random.default_rng(0).normal(size=(30, 2)).round(2)


def write_people(directory, footer="", first_site="New York"):
    sites = [first_site, *["Oslo", "New York"] * 15]
    rows = [f"s{i:02d},{x},{y},{sites[i]}\n" for i, (x, y) in enumerate(SCORES)]
    (path := directory / "people.csv").write_text(f"id,x,y,site\n{''.join(rows)}{footer}", "utf-8")
    return path


def run_check(directory, where):
    (study := directory / "study.toml").write_text(
        'views.x = { files = "people.csv", columns = "x" }\n'
        'views.y = { files = "people.csv", columns = "y" }\n'
        f'subset = {{ files = "people.csv", where = {{ {where} }} }}\n'
    )
    main(["check", str(study)])


@pytest.mark.parametrize("spelling", ["New\xa0York", "New  York", '"New\nYork"'])
def test_white_space_does_not_make_another_category(tmp_path, capsys, spelling):
    path = write_people(tmp_path, first_site=spelling)
    assert covary.read_table(path)["site"].value_counts().to_dict() == {"New York": 15, "Oslo": 15}
    run_check(tmp_path, 'site = "New York"')
    assert "15 subjects: x" in capsys.readouterr().out


@pytest.mark.parametrize("footer", ["Total,-9.00,999,", "Mean (SD),0.1 (0.9),0.2 (1.1),---"])
def test_cells_of_a_summary_row_are_not_parsed(tmp_path, capsys, footer):
    path = write_people(tmp_path, footer)
    np.testing.assert_array_equal(covary.read_table(path, ["x", "y", "site"])[["x", "y"]], SCORES)
    run_check(tmp_path, "x = { min = -100 }")
    assert "30 subjects: x" in capsys.readouterr().out


def test_pattern_matches_names_with_spaces():
    names = ["Trans X", "Trans Y", "Rot X"]
    assert select_names(["trans_?", "rot_x"], names, "confound") == names


def test_spreadsheet_error_at_the_start_of_a_matrix_row_is_a_cell(tmp_path):
    (path := tmp_path / "links.csv").write_text("# r\n#N/A,0.1,0.2\n0.1,#N/A,0.3\n0.2,0.3,#N/A\n")
    expected = [[np.nan, 0.1, 0.2], [0.1, np.nan, 0.3], [0.2, 0.3, np.nan]]
    np.testing.assert_array_equal(read_text_matrix(path)[1], expected)
    path.write_text("#DIV/0!,0.1,0.2\n0.1,1,0.3\n0.2,0.3,1\n")
    with pytest.raises(covary.InputError, match="'#DIV/0!' in row 1"):
        read_text_matrix(path)


def test_permutations_have_their_ids_in_any_column(tmp_path):
    (path := tmp_path / "permutations.csv").write_text(
        "p1,participant_id,p2,Remarks\ns3,s2,s1,late\ns2,s1,s3,\ns1,s3,s2,\n"
    )
    orders = read_permutations(path, pd.Index(["s1", "s2", "s3"]))
    assert orders.tolist() == [[1, 2, 0], [2, 0, 1]]

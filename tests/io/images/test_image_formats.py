"""Images against the NIfTI, GIFTI, CIFTI and FreeSurfer formats, and BIDS's names."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nibabel import cifti2, freesurfer, gifti
from numpy.testing import assert_allclose, assert_array_equal

from covary import InputError, read_connectivity, read_feature_groups, read_images, to_image

pytestmark = pytest.mark.filterwarnings("ignore:.*were left out:covary.core.errors.CovaryWarning")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_volume(values, voxel_size=1.0, unit="mm"):
    affine = np.diag([voxel_size] * 3 + [1])
    affine[:3, 3] = -2 * voxel_size
    image = nib.Nifti1Image(np.float32(values), affine)
    image.header.set_xyzt_units(unit)
    return image


def write_gifti(path, values, vertices=None):
    arrays = [gifti.GiftiDataArray(np.float32(values))]
    if vertices is not None:
        arrays.insert(0, gifti.GiftiDataArray(np.int32(vertices), "node index"))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    gifti.GiftiImage(darrays=arrays).to_filename(path)


def write_label(path, vertices):
    rows = [f"{vertex} 1.0 2.0 3.0 0.0" for vertex in vertices]
    Path(path).write_text("\n".join(["#!ascii label", str(len(rows)), *rows]))


@pytest.mark.parametrize(
    ("voxel_size", "unit", "expected_name"),
    [(0.002, "meter", "(-4, -4, -2)"), (2, "meter", "(-4, -4, -2)"), (0.5, "micron", None)],
)
def test_coordinates_are_in_millimetres(rng, voxel_size, unit, expected_name):
    values = rng.normal(5, 1, (2, 2, 2, 3))
    mask = make_volume(np.ones((2, 2, 2)), voxel_size, "unknown")
    table = read_images(make_volume(values, voxel_size, unit), mask=mask)
    assert table.columns[1] == (expected_name or "(-0.001, -0.001, -0.0005)")
    assert_allclose(table, values.reshape(8, 3).T, rtol=1e-6)


def test_a_model_whose_grid_is_in_microns_reads_new_scans(rng):
    values = rng.normal(5, 1, (2, 2, 2, 3))
    expected = read_images(make_volume(values, 250, "unknown"))
    pd.testing.assert_frame_equal(
        read_images(make_volume(values, 250, "micron"), like=expected), expected
    )


def test_sparse_gifti_files_may_list_different_vertices():
    write_gifti("sub-1_hemi-L.func.gii", [1, 2, 3], vertices=[4, 0, 2])
    write_gifti("sub-2_hemi-L.func.gii", [4, 5, 6, 7], vertices=[0, 2, 4, 7])
    write_gifti("lh.atlas.gii", [1, 1, 1, 1, 2, 2, 2, 2, 2, 2])
    table = read_images("sub-*")
    assert table.to_dict("list") == {"left 0": [2, 4], "left 2": [3, 5], "left 4": [1, 6]}
    assert_array_equal(read_images("sub-*", atlas="lh.atlas.gii"), [[2.5, 1], [4.5, 6.5]])
    vertices, values = to_image(table.iloc[1], table).darrays
    assert vertices.intent == nib.nifti1.intent_codes["node index"]
    assert_array_equal(values.data[np.isin(vertices.data, [0, 2, 4])], [4, 5, 6])
    write_gifti("repeated.gii", [1, 2], vertices=[3, 3])
    with pytest.raises(InputError, match="NODE_INDEX"):
        read_images("repeated.gii")


def test_a_mesh_states_the_hemisphere_of_its_values(rng):
    meta = {"AnatomicalStructurePrimary": "CortexRight"}
    arrays = [
        gifti.GiftiDataArray(np.float32([[1, 2, 3, 4]]), "shape"),
        gifti.GiftiDataArray(np.float32(rng.normal(size=(4, 3))), "pointset", meta=meta),
        gifti.GiftiDataArray(np.float32(rng.normal(size=(4, 3))), "vector"),
    ]
    table = read_images(gifti.GiftiImage(darrays=arrays))
    assert table.iloc[0].to_dict() == {f"right {vertex}": vertex + 1 for vertex in range(4)}
    with pytest.raises(InputError, match="is a mesh"):
        read_images(gifti.GiftiImage(darrays=arrays[1:]))


@pytest.mark.parametrize(
    ("path", "side"),
    [
        ("rh.left_hand.gii", "right"),
        ("s1.right_vs_rest.L.func.gii", "left"),
        ("rh/s1_left_foot.gii", "right"),
        ("R/s1_left.gii", "left"),
        ("sub-L_task-left_map.gii", "vertex"),
        ("left_minus_right.gii", "vertex"),
    ],
)
def test_explicit_hemisphere_markers_take_precedence(path, side):
    write_gifti(path, [1, 2])
    assert read_images(path).columns[0] == f"{side} 0"


def test_different_contrasts_are_not_joined_as_hemispheres():
    write_gifti("sub-1_left_hand_hemi-L.gii", [1, 2])
    write_gifti("sub-1_right_hand_hemi-R.gii", [1, 2])
    with pytest.raises(InputError, match="Several files have the id 'sub-1'"):
        read_images("*.gii")


@given(seed=st.integers(0, 1000))
def test_cifti_files_are_matched_by_structure_and_vertex(seed):
    rng = np.random.default_rng(seed)
    surface, volume = cifti2.BrainModelAxis.from_surface, cifti2.BrainModelAxis.from_mask
    vertices = np.append(0, 1 + rng.permutation(8)[:5])
    thalamus = volume(np.ones((2, 1, 1)), "thalamus_left", np.eye(4))
    scan_axis = surface(vertices, 9, "cortex_left") + thalamus
    values = np.float32(rng.normal(size=(3, 8)))
    scans = cifti2.Cifti2Image(values, (cifti2.ScalarAxis([*"abc"]), scan_axis))
    vertex_labels = np.append(1, rng.integers(1, 3, 8))  # 2 is unassigned
    names = {key: (name, (0, 0, 0, 1)) for key, name in enumerate(["none", "V1", "???", "LGN"])}

    def make_atlas(vertex_count):
        axis = thalamus[1:] + surface(np.arange(9), vertex_count, "cortex_left")
        labels = np.float32([[3, *vertex_labels]])
        return cifti2.Cifti2Image(labels, (cifti2.LabelAxis(["atlas"], names), axis))

    table = read_images(scans, atlas=make_atlas(9))
    assert list(table) == ["V1", "LGN"]
    assert_allclose(table["V1"], values[:, :6][:, vertex_labels[vertices] == 1].mean(1), atol=1e-6)
    assert_array_equal(table["LGN"], values[:, 7])
    with pytest.raises(InputError, match="grids differ"):
        read_images(scans, atlas=make_atlas(12))


def test_a_cifti_matrix_needs_the_same_parcels_on_both_axes():
    dense = cifti2.BrainModelAxis.from_surface([0, 1], 2, "cortex_left")
    parcels = cifti2.ParcelsAxis.from_brain_models([("a", dense[:1]), ("b", dense[1:])])
    for axes, message in (
        ((parcels[[1, 0]], parcels), "other parcels"),
        ((parcels, dense), "dense"),
    ):
        with pytest.raises(InputError, match=message):
            read_images(cifti2.Cifti2Image(np.ones((2, 2), "f4"), axes))


@pytest.fixture
def surface_values(rng):
    values = np.float32(rng.normal(2.5, 0.2, (2, 12)))
    for subject, row in enumerate(values):
        write_gifti(f"lh.sub-{subject}.gii", row[:6])
        write_gifti(f"rh.sub-{subject}.gii", row[6:])
    return values


def test_annotations_of_both_hemispheres(surface_values):
    colors = np.array([[10, 0, 0, 0], [20, 0, 0, 0], [30, 0, 0, 0]])
    for side, labels in (("lh", [0, 0, 1, 2, 2, -1]), ("rh", [2, 1, 1, 0, 0, 0])):
        names = ["insula", "Medial_wall", "cuneus"]
        freesurfer.write_annot(f"{side}.custom.annot", np.array(labels), colors, names)
    vertices = {"left insula": [0, 1], "left cuneus": [3, 4]}
    vertices |= {"right insula": [9, 10, 11], "right cuneus": [6]}
    table = read_images("*.gii", atlas="*.annot")
    assert list(table) == list(vertices)
    for region, indices in vertices.items():
        assert_allclose(table[region], surface_values[:, indices].mean(axis=1), rtol=1e-6)
    masked = read_images("*.gii", mask="*.annot")
    assert_array_equal(masked, surface_values[:, [0, 1, 3, 4, 6, 9, 10, 11]])
    assert read_feature_groups("*.annot", masked)["right 0"] == "right cuneus"
    Path("lh.damaged.annot").write_bytes(b"\0\0\0\5")
    with pytest.raises(InputError, match="cannot be read as a FreeSurfer annotation"):
        read_images("lh*.gii", atlas="lh.damaged.annot")


def test_labels_are_regions_or_a_mask(surface_values):
    write_label("lh.V1.label", [0, 5])
    write_label("lh.V2.label", [1])
    write_label("rh.V1.label", [2, 3])
    table = read_images("*.gii", atlas="*.label")
    assert list(table) == ["left V1", "left V2", "right V1"]
    assert_allclose(table["right V1"], surface_values[:, 8:10].mean(axis=1), rtol=1e-6)
    write_label("lh.MT.label", [1, 2])
    assert_array_equal(read_images("*.gii", mask="lh*.label"), surface_values[:, [0, 1, 2, 5]])
    write_label("rh.fine.label", [6])
    for scans, atlas, message in (
        ("*.gii", "lh*.label", "share vertices"),
        ("lh*.gii", "rh.V1.label", "hemisphere of rh.V1.label is right"),
        ("*.gii", "rh.fine.label", "lists vertex 6"),
        (make_volume(np.ones((2, 2, 2))), "lh.V1.label", "lists surface vertices"),
    ):
        with pytest.raises(InputError, match=message):
            read_images(scans, atlas=atlas)


@pytest.mark.parametrize(
    ("template", "expected_ids"),
    [
        ("s8mwp1sub-0{}_T1w.nii", ["sub-01", "sub-02"]),
        ("y_rsub-a+{}.nii", ["sub-a+1", "sub-a+2"]),
        ("smwc1P0{}.nii", ["P01", "P02"]),
        ("wp10{}.nii", ["wp101", "wp102"]),
        ("wsub-01_ses-{}_T1w.nii", ["sub-01_ses-1", "sub-01_ses-2"]),
        ("ses-{}/sub-01_gm.nii", ["sub-01_ses-1", "sub-01_ses-2"]),
        ("sub-0{}_ses-1.nii", ["sub-01", "sub-02"]),
    ],
)
def test_ids_from_file_names(template, expected_ids):
    for number in (1, 2):
        (path := Path(template.format(number))).parent.mkdir(exist_ok=True)
        make_volume(np.ones((2, 2, 2))).to_filename(path)
    assert list(read_images(template.format("*")).index) == expected_ids


@given(
    size=st.integers(3, 6),
    subject_axis=st.sampled_from([0, 2]),
    triangle=st.sampled_from([np.triu, np.tril]),
    fill_value=st.sampled_from([0, np.nan]),
)
def test_a_cubic_stack_of_triangles_is_read_by_subject(size, subject_axis, triangle, fill_value):
    matrices = np.random.default_rng(0).normal(size=(size, size, size))
    matrices += matrices.mT
    stack = np.where(triangle(np.ones((size, size))), matrices, fill_value)
    table = read_connectivity(np.moveaxis(stack, 0, subject_axis))
    assert_array_equal(table, matrices[:, *np.triu_indices(size, 1)])


@pytest.mark.parametrize(
    "text",
    [
        "Streamlines,,,\n,,,\nNode,a,b,c\na,0,1028.5,7\nb,1028.5,0,12\nc,7,12,0\n",
        "sep=;\n0;1.028,5;7\n1.028,5;0;12\n7;12;0\n",
        '0,"1,028.5",7\n"1,028.5",0,12\n7,12,0\n',
        "inf\t1028,5\tn/a\n1028,5\tinf\t12\n7\t12\tinf\n",
    ],
)
def test_matrices_from_spreadsheets(text):
    Path("links.csv").write_text(text)
    assert_array_equal(read_connectivity("links.csv"), [[1028.5, 7, 12]])


@pytest.mark.parametrize("mark", ",.")
def test_thousands_in_a_matrix_are_not_read_as_decimals(mark):
    Path("links.tsv").write_text(f"0\t1{mark}028\t986\n1{mark}028\t0\t12\n986\t12\t0\n")
    with pytest.raises(InputError, match="decimals or thousands"):
        read_connectivity("links.tsv")


@pytest.mark.parametrize("is_directed", [False, True])
def test_labelled_matrices_are_matched_by_node_name(rng, is_directed):
    values, nodes = rng.normal(size=(5, 5)).round(3), ["V1", "PCC", "mPFC", "ACC", "insula"]
    table = pd.DataFrame(values if is_directed else values + values.T, nodes, nodes)
    shuffled = table.iloc[:, [3, 0, 4, 2, 1]]
    shuffled.to_csv("columns.csv")
    shuffled.assign(node=nodes).to_csv("labels_last.csv", index=False)
    shuffled.iloc[::-1].assign(network="default").to_csv("annotated.csv")
    table.assign(network="default").to_csv("from_r.csv", index_label=False)
    sources = [shuffled, "columns.csv", "labels_last.csv", "annotated.csv", "from_r.csv"]
    if not is_directed:
        shuffled.to_csv("header_only.csv", index=False)
        sources.append("header_only.csv")
    actual = read_connectivity([table, *sources]).to_numpy()
    is_edge = ~np.eye(5, dtype=bool) if is_directed else ~np.tri(5, dtype=bool)
    np.testing.assert_allclose(actual, np.tile(table.to_numpy()[is_edge], (len(actual), 1)))


@pytest.mark.parametrize("cell", ["(0.2)", "0.2-"])
def test_negative_connections_in_accounting_notation(cell):
    Path("links.csv").write_text(f"1,{cell},0.1\n{cell},1,0.4\n0.1,0.4,1\n")
    assert read_connectivity("links.csv").iloc[0].tolist() == [-0.2, 0.1, 0.4]


def test_reordered_columns_do_not_make_a_matrix_directed(rng):
    matrix = np.corrcoef(rng.normal(size=(5, 20)))
    np.savetxt("shuffled.txt", matrix[:, [1, 0, 2, 4, 3]], fmt="%.4f")
    with pytest.raises(InputError, match="columns are in another order"):
        read_connectivity("shuffled.txt")
    np.savetxt("ring.txt", np.roll(np.eye(5), 1, axis=1))
    assert read_connectivity("ring.txt")["1 > 2"].item() == 1


@pytest.mark.parametrize(
    "text",
    [
        "node,a,b,c\n,mm,mm,mm\na,0,1,2\nb,3,0,4\nc,5,6,0\n",
        "node,c,a,b\nunit,mm,mm,mm\na,2,0,1\nb,4,3,0\nc,0,5,6\n",
        "a,b,c\nmm,mm,mm\n0,1,2\n3,0,4\n5,6,0\n",
        ",DMN,,Visual\nnode,c,a,b\na,2,0,1\nb,4,3,0\nc,0,5,6\n",
        ",1,2,3\n,a,b,c\na,0,1,2\nb,3,0,4\nc,5,6,0\n",
        ",,DMN,DMN,Visual\n,,b,a,c\nDMN,a,1,0,2\nDMN,b,0,3,4\nVisual,c,6,5,0\n",
        "node,a,b,c\na,0,1,2\nb,3,0,4\nc,5,6,0\nTotal,8,7,6\n",
        "node,a,b,c,\na,0,1,2,\nb,3,0,4,\nc,5,6,0,\nSum,8,7,6,\n",
        "a,0,1,2\nb,3,0,4\nc,5,6,0\nTotal,8,7,6\n",
        "a,9,1,2\nb,3,9,4\nc,5,6,9\nMean,5.67,5.33,5\n",
        "a b c Total\na 0 1 2 3\nb 3 0 4 7\nc 5 6 0 11\n",
        ",c,a,b,Total\na,2,0,1,3\nb,4,3,0,7\nc,0,5,6,11\nTotal,6,8,7,21\n",
        ",a,b,c,Strength\na,0,1,2,3\nb,3,0,4,7\nc,5,6,0,11\nTotal,8,7,6,\n",
        ",a,b,c,All\n,n,n,n,n\na,0,1,2,3\nb,3,0,4,7\nc,5,6,0,11\nAll,8,7,6,21\nMean,4,3.5,3,\n",
    ],
)
def test_units_totals_and_second_header_rows_are_not_nodes(text):
    Path("links.csv").write_text(text)
    expected = {"a > b": 1, "a > c": 2, "b > a": 3, "b > c": 4, "c > a": 5, "c > b": 6}
    assert read_connectivity("links.csv").iloc[0].to_dict() == expected


def test_two_header_rows_are_merged_if_neither_is_unique(rng):
    nodes = pd.MultiIndex.from_product([["lh", "rh"], ["V1", "PCC"]])
    table = pd.DataFrame(rng.normal(size=(4, 4)), nodes, nodes)
    table.iloc[:, ::-1].to_csv("links.csv")
    actual = read_connectivity("links.csv")
    assert actual.columns[1] == "lh V1 > rh V1"
    assert_allclose(actual.iloc[0], table.to_numpy()[~np.eye(4, dtype=bool)])


def test_two_header_rows_that_do_not_match_the_row_labels_are_rejected():
    Path("links.csv").write_text(",DMN,,Visual\n,x,y,z\na,0,1,2\nb,3,0,4\nc,5,6,0\n")
    with pytest.raises(InputError, match="two header rows, but neither matches the row labels"):
        read_connectivity("links.csv")


@pytest.mark.parametrize("has_header", [True, False])
def test_a_node_named_like_a_statistic_is_retained(rng, has_header):
    nodes = ["V1", "V2", "V3", "Median cingulate", "Total"]
    matrix = np.corrcoef(rng.normal(size=(5, 20)))
    pd.DataFrame(matrix, nodes, nodes).to_csv("links.csv", header=has_header)
    assert_allclose(read_connectivity("links.csv").iloc[0], matrix[np.triu_indices(5, 1)])


def test_a_node_of_a_complete_graph_is_not_a_row_of_means():
    nodes = ["age", "iq", "mean"]
    pd.DataFrame(1 - np.eye(3), nodes, nodes).to_csv("links.csv")
    assert list(read_connectivity("links.csv")) == ["age ~ iq", "age ~ mean", "iq ~ mean"]

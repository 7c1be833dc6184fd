"""Read and write images, against nilearn's maskers and NumPy indexing."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nibabel import cifti2, gifti
from nilearn.maskers import NiftiLabelsMasker
from nilearn.masking import apply_mask
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import savemat
from scipy.sparse import csc_matrix

import covary
from covary import PLS, CovaryWarning, InputError, Views, read_connectivity, read_images, to_image
from covary.study.loading.reader import read_study
from covary.study.schema import Study

AFFINE = np.array([[-2, 0, 0, 6], [0, 3, 0, -9], [0, 0, 4, -8], [0, 0, 0, 1.0]])
IDS = [f"sub-{number:02d}" for number in range(1, 13)]


def make_nifti(values, affine=AFFINE):
    return nib.Nifti1Image(np.asarray(values, np.float32), affine)


def make_surface(maps, **meta):
    arrays = [gifti.GiftiDataArray(np.asarray(values, np.float32)) for values in maps]
    return gifti.GiftiImage(darrays=arrays, meta=gifti.GiftiMetaData(meta))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def volumes(rng):
    return rng.normal(5, 1, (5, 6, 7, 12)).astype(np.float32)


@pytest.fixture
def mask(rng):
    return make_nifti(rng.random((5, 6, 7)) < 0.5)


def test_a_series_and_single_files_match_nilearn(volumes, mask):
    make_nifti(volumes).to_filename("all.nii.gz")
    Path("ids.txt").write_text("\n".join(IDS))
    for index, name in enumerate(IDS):
        make_nifti(volumes[..., index]).to_filename(f"{name}_T1w.nii")
    table = read_images("all.nii.gz", mask=mask, ids="ids.txt")
    assert_array_equal(table, apply_mask(make_nifti(volumes), mask))
    assert list(table.index) == IDS
    pd.testing.assert_frame_equal(read_images("sub-*.nii", mask=mask), table)
    restored_image = to_image(table.T, table)
    assert_array_equal(restored_image.affine, AFFINE)
    assert_array_equal(restored_image.get_fdata(), volumes * mask.get_fdata()[..., None])


@given(axes=st.permutations([0, 1, 2]), flips=st.tuples(*[st.sampled_from([1, -1])] * 3))
def test_features_are_invariant_to_axis_order(axes, flips):
    volumes = np.random.default_rng(0).normal(5, 1, (3, 4, 5, 2))
    first, second = (make_nifti(volumes[..., index]) for index in range(2))
    reoriented = second.as_reoriented(np.column_stack([axes, flips]))
    table = read_images([first, second])
    pd.testing.assert_frame_equal(read_images([first, reoriented]), table)
    pd.testing.assert_frame_equal(
        read_images([reoriented, first]).iloc[::-1][table.columns].reset_index(drop=True), table
    )
    assert table["(4, -3, 4)"][1] == np.float32(volumes[1, 2, 3, 1])


def test_an_atlas_gives_the_regions_means(volumes, rng):
    labels = rng.choice([0, 3, 7, 20], (5, 6, 7))
    Path("names.tsv").write_text("index\tname\n20\tinsula\n3\tcuneus\n7\tpons\n")
    table = read_images(make_nifti(volumes), atlas=make_nifti(labels), atlas_names="names.tsv")
    masker = NiftiLabelsMasker(make_nifti(labels), standardize=None)
    assert_allclose(table, masker.fit_transform(make_nifti(volumes)), rtol=1e-6)
    restored_values = to_image(pd.Series({"pons": 2.0, "cuneus": 1.0}), table).get_fdata()
    assert_array_equal(restored_values, 2 * (labels == 7) + (labels == 3))


def test_background_and_missing_voxels_are_excluded(volumes):
    volumes[0], volumes[1, 0, 0, 4], volumes[2, 0, 0, :11] = 0, np.nan, 0
    with pytest.warns(CovaryWarning, match="1 of the 168 features .* most of all in 'sub-05'"):
        table = read_images(make_nifti(volumes), ids=IDS)
    assert_array_equal(table, volumes.reshape(-1, 12)[43:].T)


def test_different_grids_and_bad_masks_are_named(volumes, mask):
    first, shifted = make_nifti(volumes[..., 0]), AFFINE + np.eye(4, k=3)
    first.to_filename("a1.nii")
    make_nifti(volumes[..., 1], shifted).to_filename("a2.nii")
    Path("cut.nii").write_bytes(Path("a1.nii").read_bytes()[:500])
    for images, options, message in (
        ("a?.nii", {}, r"grids differ: a2.nii is 5 x 6 x 7 .* from \(7, -9, -8\), but a1.nii"),
        ([first, make_nifti(volumes[1:, ..., 0])], {}, "is 4 x 6 x 7 voxels"),
        (first, {"mask": make_nifti(mask.get_fdata(), shifted)}, "grids differ: the mask"),
        (first, {"mask": first}, "holds fractions"),
        (first, {"mask": make_nifti(0 * volumes[..., 0])}, "is empty"),
        ([first, make_nifti(volumes)], {}, "holds 12 volumes"),
        (make_nifti(volumes), {"ids": IDS[1:]}, "11 ids for the 12 scans"),
        ("b*.nii", {}, "No file matches"),
        ("cut.nii", {}, "cut.nii"),
    ):
        with pytest.raises(InputError, match=message):
            read_images(images, **options)


def test_hemispheres_are_joined_on_input_and_split_on_output(rng):
    left, right = rng.normal(5, 1, (12, 30)), rng.normal(5, 1, (12, 28))
    for name, left_values, right_values in zip(IDS, left, right, strict=True):
        make_surface([left_values]).to_filename(f"{name}_hemi-L_thickness.shape.gii")
        make_surface([right_values]).to_filename(f"{name}_hemi-R_thickness.shape.gii")
    table = read_images("*.gii")
    assert_allclose(table, np.hstack([left, right]), rtol=1e-6)
    assert (list(table.index), table.columns[30]) == (IDS, "right 0")
    restored_image = to_image(table.iloc[2], table)["right"]
    assert_allclose(restored_image.agg_data(), right[2], rtol=1e-6)
    assert restored_image.meta["AnatomicalStructurePrimary"] == "CortexRight"
    make_surface([np.arange(30) % 3]).to_filename("lh.atlas.gii")
    make_surface([np.arange(28) % 3]).to_filename("rh.atlas.gii")
    regions = read_images("sub*.gii", atlas=["rh.atlas.gii", "lh.atlas.gii"])
    assert_allclose(regions["right region 2"], right[:, 2::3].mean(axis=1), rtol=1e-6)
    assert_allclose(regions["left region 1"], left[:, 1::3].mean(axis=1), rtol=1e-6)


def test_cifti_round_trip(rng):
    models = cifti2.BrainModelAxis.from_surface([1, 4, 5], 9, "cortex_left")
    models += cifti2.BrainModelAxis.from_mask(np.ones((2, 1, 2)), "thalamus_left", AFFINE)
    values = rng.normal(5, 1, (12, 7)).astype(np.float32)
    cifti2.Cifti2Image(values, (cifti2.ScalarAxis(IDS), models)).to_filename("all.dscalar.nii")
    table = read_images("all.dscalar.nii", ids=IDS)
    assert_array_equal(table, values)
    assert table.columns[1] == "cortex_left 4"
    to_image(table.iloc[3], table).to_filename("back.dscalar.nii")
    restored_image = nib.load("back.dscalar.nii")
    assert restored_image.header.get_axis(1) == models
    assert_array_equal(restored_image.get_fdata(), values[[3]])

    names = {key: (name, (0, 0, 0, 1)) for key, name in enumerate(["???", "V1", "LGN"])}
    labels = np.array([[1, 1, 0, 2, 2, 2, 0]], np.float32)
    atlas = cifti2.Cifti2Image(labels, (cifti2.LabelAxis(["parcels"], names), models))
    regions = read_images("all.dscalar.nii", atlas=atlas)
    assert_allclose(regions["LGN"], values[:, 3:6].mean(axis=1), rtol=1e-6)

    parts = [("a", models[:2]), ("b", models[2:5]), ("c", models[5:])]
    parcels = cifti2.ParcelsAxis.from_brain_models(parts)
    table = read_images(cifti2.Cifti2Image(values[:, :3], (cifti2.ScalarAxis(IDS), parcels)))
    assert list(table) == ["a", "b", "c"]
    assert to_image(table.mean(), table).header.get_axis(1) == parcels
    matrix = values[:3, :3] + values[:3, :3].T
    cifti2.Cifti2Image(matrix, (parcels, parcels)).to_filename("sub-1.pconn.nii")
    table = read_connectivity("sub-1.pconn.nii")
    assert table["a ~ c"]["sub-1"] == matrix[0, 2]
    assert_array_equal(to_image(table.iloc[0], table).get_fdata(), matrix * (1 - np.eye(3)))


WRITERS = {
    "spaces": lambda m, file: np.savetxt(file, m),
    "commas": lambda m, file: np.savetxt(file, m, delimiter=","),
    "upper triangle": lambda m, file: np.savetxt(file, np.triu(m)),
    "lower triangle": lambda m, file: pd.DataFrame(m).where(np.tri(4) > 0).to_csv(file),
    "infinite diagonal": lambda m, file: np.savetxt(file, m + np.diag([np.inf] * 4)),
    "header": lambda m, file: pd.DataFrame(m, columns=[*"abcd"]).to_csv(file, index=False),
    "pandas": lambda m, file: pd.DataFrame(m).to_csv(file, sep="\t"),
    "R": lambda m, file: pd.DataFrame(m, [*"abcd"], [*"abcd"]).to_csv(
        file, sep=" ", index_label=False
    ),
    "German": lambda m, file: pd.DataFrame(m, [*"abcd"], [*"abcd"]).to_csv(
        file, sep=";", decimal=","
    ),
}


@pytest.fixture
def matrices(rng):
    return (stack := rng.standard_normal((12, 4, 4))) + stack.mT


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_matrices_as_text(write, matrices):
    for name, matrix in zip(IDS, matrices, strict=True):
        write(matrix, f"{name}.txt")
    table = read_connectivity("*.txt")
    assert_allclose(table, matrices[:, *np.triu_indices(4, 1)])
    assert_allclose(to_image(table.loc["sub-03"], table), matrices[2] * (1 - np.eye(4)), rtol=1e-6)


@pytest.mark.parametrize("layout", [{}, {"index": False}, {"index": False, "header": False}])
@pytest.mark.parametrize("node", range(3))
def test_an_empty_row_is_a_node_without_values(node, layout, matrices):
    matrix = pd.DataFrame(matrices[0], [*"abcd"], [*"abcd"])
    matrix.iloc[node] = matrix.iloc[:, node] = np.nan
    Path("m.csv").write_text(matrix.to_csv(**layout) + ",,,\n")
    with pytest.warns(CovaryWarning, match="3 of the 6 features"):
        table = read_connectivity("m.csv")
    expected = matrix.to_numpy()[np.triu_indices(4, 1)]
    assert_allclose(table.iloc[0], expected[~np.isnan(expected)])


@pytest.mark.parametrize(
    "text",
    [
        "1,A\n2,B\n3,C\n",
        "1 A 2001\n2 B 2002\n3 C 2101\n",
        ",index,name\n0,1,A\n1,2,B\n2,3,C\n3,4,D\n",
        "id;hemisphere;label\n3;R;C\n1;L;A\n2;L;B\n",
    ],
)
def test_tables_of_atlas_names(text, volumes, rng):
    Path("names.txt").write_text(text)
    labels = rng.integers(1, 5, (5, 6, 7))
    volumes[labels == 4] = np.nan
    atlas = make_nifti(labels % 4)
    assert list(read_images(make_nifti(volumes), atlas=atlas, atlas_names="names.txt")) == [*"ABC"]
    with pytest.warns(CovaryWarning, match="No scan covers 'region 4'"):
        table = read_images(make_nifti(volumes), atlas=make_nifti(labels))
    assert_array_equal(to_image([1, 2, 3], table).get_fdata(), labels % 4)


def test_orientation_hemisphere_and_ids_are_never_guessed(volumes):
    centered_affine = np.array([[2.0, 0, 0, -4], [0, 2, 0, -5], [0, 0, 2, -6], [0, 0, 0, 1]])
    make_nifti(volumes[..., 0], centered_affine).to_filename("sub-1.nii")
    (unoriented := make_nifti(volumes[..., 1], None)).header.set_zooms((2, 2, 2))
    unoriented.to_filename("sub-2.nii")
    with pytest.raises(InputError, match=r"header of sub-2\.nii gives no orientation"):
        read_images("sub-?.nii")
    assert list(read_images(pd.Series(["sub-1.nii"])).index) == ["sub-1"]
    for side in ("lh", "rh"):
        overlay = volumes.reshape(-1, 1, 1, 12)[..., 0]
        nib.MGHImage(overlay, np.eye(4)).to_filename(f"{side}.thickness.mgh")
    with pytest.raises(InputError, match="grids differ"):
        read_images("rh.thickness.mgh", like=read_images("lh.thickness.mgh"))
    make_surface([[1, 2]], AnatomicalStructurePrimary="CortexLeft").to_filename("rh.a.gii")
    with pytest.raises(InputError, match="its header says left"):
        read_images("rh.a.gii")


def test_stacks_and_directed_matrices(matrices, rng):
    np.save("first.npy", matrices)
    savemat("last.mat", {"fc": np.moveaxis(matrices, 0, 2), "note": "subjects last"})
    for source in ("first.npy", "last.mat", list(matrices)):
        assert_array_equal(read_connectivity(source), matrices[:, *np.triu_indices(4, 1)])
    directed = rng.standard_normal((12, 4, 4))
    assert_array_equal(read_connectivity(directed)["3 > 1"], directed[:, 2, 0])
    assert read_connectivity([directed[0], np.triu(directed[1])])["2 > 1"][1] == 0
    savemat("sparse.mat", {"W": csc_matrix(matrices[0])})
    assert read_connectivity("sparse.mat")["1 ~ 2"].item() == matrices[0, 0, 1]
    for source, message in (
        ([matrices[0], directed[0]], "directed"),
        (np.ones((3, 4, 5)), "is square"),
        ([matrices[0], matrices[1, :3, :3]], "grids differ"),
    ):
        with pytest.raises(InputError, match=message):
            read_connectivity(source)


def test_a_saved_model_reads_new_scans_and_returns_maps(volumes, mask, rng):
    table, scores = read_images(make_nifti(volumes), mask=mask), rng.standard_normal((12, 2))
    model = PLS().fit(Views({"brain": table.iloc[:10], "scores": scores[:10]}))
    loaded_model = covary.load(covary.save(model, "model.covary"))
    new_scans = read_images(make_nifti(volumes[..., 10:]), like=loaded_model)
    assert_allclose(loaded_model.transform(new_scans), model.transform(table.iloc[10:]))
    image = to_image(loaded_model.weights_["brain"], loaded_model)
    assert_allclose(apply_mask(image, mask).T, model.weights_["brain"], atol=1e-7)
    with pytest.raises(InputError, match="grids differ"):
        read_images(make_nifti(volumes, 2 * AFFINE), like=loaded_model)


def test_to_image_ignores_a_removed_view(volumes):
    table = read_images([make_nifti(volume) for volume in np.moveaxis(volumes, -1, 0)])
    data = Views({"first": table, "second": table}).without(["first"])
    assert to_image(table.iloc[0], data).shape == volumes.shape[:3]


def test_the_id_file_of_a_4d_image_accepts_compound_ids(volumes):
    make_nifti(volumes).to_filename("all.nii")
    index = pd.MultiIndex.from_product([["oslo", "rome"], range(1, 7)], names=["site", "subject"])
    index.to_frame().to_csv("ids.csv", index=False)
    pd.DataFrame({"first_voxel": volumes[0, 0, 0]}, index).iloc[::-1].to_csv("table.csv")
    views = {
        "brain": {"files": "all.nii", "ids": "ids.csv", "id": ["site", "subject"]},
        "table": {"files": "table.csv", "id": ["site", "subject"]},
    }
    data = read_study(Study.from_settings({"views": views}, "study")).data
    assert data.arrays["brain"].shape == (12, 210)
    assert_allclose(data.arrays["brain"][:, :1], data.arrays["table"], rtol=1e-6)
    assert data.groups is None


def test_ids_may_end_with_a_summary_row(tmp_path, rng):
    image, path = nib.Nifti1Image(rng.normal(size=(2, 2, 2, 12)), AFFINE), tmp_path / "ids.csv"
    rows = [f"{subject},30" for subject in IDS]
    path.write_text("\n".join(["participant_id,age", *rows, "Total,360"]))
    assert read_images(image, ids=path).index.tolist() == IDS
    path.write_text("\n".join(["participant_id,age", *rows[:6], "Total,180", *rows[6:]]))
    with pytest.raises(InputError, match="no id on line 8"):
        read_images(image, ids=path)


def test_names_in_atlas_and_group_tables_are_normalized(tmp_path, rng):
    (path := tmp_path / "t.csv").write_text("index,name\n1,pre\u0301\xa0SMA\n2,V1\n", "utf-8")
    atlas = nib.Nifti1Image(np.arange(8.0).reshape(2, 2, 2) % 2 + 1, AFFINE)
    image = nib.Nifti1Image(rng.normal(size=(2, 2, 2, 12)), AFFINE)
    assert list(read_images(image, ids=IDS, atlas=atlas, atlas_names=path)) == ["pré SMA", "V1"]
    path.write_text("feature,group\nleft\xa0V1,visual\nright V1,visual\n", "utf-8")
    assert covary.read_feature_groups(str(path)).index.tolist() == ["left V1", "right V1"]

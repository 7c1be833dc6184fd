"""The adjacency, cluster tables and atlas labels of volumes, surfaces, CIFTI and connectivity."""

import nibabel
import numpy as np
import pandas as pd
import pytest
from nibabel import cifti2, gifti
from numpy.testing import assert_array_equal

from covary import InputError, Views, read_connectivity, read_images, univariate_test
from covary.data.spatial.adjacency import build_incidence_matrix
from covary.data.spatial.clusters import build_cluster_table, format_cluster_regions

AFFINE = np.array([[-4.0, 0, 0, 20], [0, 4, 0, -10], [0, 0, 4, 6], [0, 0, 0, 1]])
STRIP = np.array([[i, i + 1, i + 2] for i in range(4)], np.int32)
"""Four triangles on six vertices, in which each vertex is adjacent to the next two."""


def list_adjacent_pairs(scans):
    incidence = build_incidence_matrix(scans.attrs["space"], scans.columns, "brain").toarray()
    rows, columns = np.nonzero(np.triu(incidence @ incidence.T, 1))
    return set(zip(scans.columns[rows], scans.columns[columns], strict=True))


def tabulate_map(values, scans):
    maps = pd.DataFrame({1: np.ravel(values)}, scans.columns)
    return build_cluster_table(maps, 1 / (1 + maps**2), scans.attrs["space"], "brain")


def write_mesh(path, offset):
    points = np.arange(6)[:, None] * np.float32([0, 10, 0]) + np.float32([offset, 0, 0])
    if path.suffix == ".gii":
        arrays = [gifti.GiftiDataArray(np.float32(points), "pointset")]
        gifti.GiftiImage(darrays=[*arrays, gifti.GiftiDataArray(STRIP, "triangle")]).to_filename(
            path
        )
    else:
        nibabel.freesurfer.write_geometry(path, points, STRIP)
    return path


def test_table_of_a_volume_with_an_atlas_on_a_finer_grid(rng):
    labels = np.zeros((20, 6, 6), np.int16)
    labels[:8], labels[8:16] = 1, 2
    scans = read_images(
        nibabel.Nifti1Image(rng.normal(size=(10, 3, 3, 6)), AFFINE),
        label_atlas=nibabel.Nifti1Image(labels, AFFINE @ np.diag([0.5, 0.5, 0.5, 1])),
        atlas_names={1: "lateral", 2: "medial"},
    )
    values = np.zeros((10, 3, 3))
    values[:, 1, 1] = [9, 3, 8, 2, 2, 7, 1, 1, -5, 0]  # the 8 is too near the 9 to be listed
    values[9, 2, 2] = -4  # it shares only a corner with the -5
    table = tabulate_map(values, scans)
    assert table[["cluster", "peak", "size", "statistic"]].to_numpy().tolist() == [
        [1, 1, 8, 9],
        [1, 2, 8, 7],
        [2, 1, 1, -5],
        [3, 1, 1, -4],
    ]
    assert table.loc[1, ["x", "y", "z", "volume_mm3", "p"]].tolist() == [0, -6, 10, 512, 0.02]
    assert table["region"].fillna("").tolist() == ["lateral", "medial", "", ""]
    assert format_cluster_regions(table)["regions"][0] == "lateral (50%); medial (50%)"
    assert list(tabulate_map(0 * values, scans)) == list(table)


def test_regions_are_adjacent_if_they_share_a_face(rng):
    atlas = nibabel.Nifti1Image(np.int16([1, 1, 2, 0, 3]).repeat(4).reshape(5, 2, 2), AFFINE)
    scans = read_images(nibabel.Nifti1Image(rng.normal(size=(5, 2, 2, 6)), AFFINE), atlas=atlas)
    assert list_adjacent_pairs(scans) == {("region 1", "region 2")}
    assert tabulate_map([2, 1, 0], scans).loc[0, ["x", "volume_mm3"]].tolist() == [18, 12 * 64]


def test_connections_are_adjacent_if_they_share_a_node(rng):
    stack = rng.normal(size=(6, 4, 4))
    scans = read_connectivity(stack + stack.mT)[["1 ~ 2", "2 ~ 4", "3 ~ 4"]]
    assert list_adjacent_pairs(scans) == {("1 ~ 2", "2 ~ 4"), ("2 ~ 4", "3 ~ 4")}
    table = tabulate_map([3, 0, 2], scans)
    assert table["feature"].tolist() == ["1 ~ 2", "3 ~ 4"]
    assert "x" not in table


def test_surfaces_require_their_meshes(rng, tmp_path):
    score = rng.normal(size=30)
    for side, effect in (("L", 0), ("R", 3)):
        maps = np.float32(rng.normal(size=(30, 6)) + effect * score[:, None])
        image = gifti.GiftiImage(darrays=list(map(gifti.GiftiDataArray, maps)))
        image.to_filename(tmp_path / f"hemi-{side}.func.gii")
    files = str(tmp_path / "*.func.gii")
    mesh = [write_mesh(tmp_path / "rh.white", 30), write_mesh(tmp_path / "hemi-L.surf.gii", -30)]
    scans = read_images(files, mesh=mesh)
    assert list_adjacent_pairs(scans) == {
        (f"{side} {a}", f"{side} {b}")
        for side in ("left", "right")
        for a in range(6)
        for b in range(a + 1, min(a + 3, 6))
    }
    options = {"correction": "tfce", "n_resamples": 99, "random_state": 0}
    result = univariate_test(Views({"brain": scans, "score": score}), **options)
    assert result.find_clusters().loc[0, ["size", "x"]].tolist() == [6, 30]
    assert result.build_thresholded_image()["right"].agg_data().min() > 3
    with pytest.raises(InputError, match="'brain' has no mesh"):
        univariate_test(Views({"brain": read_images(files), "score": score}), **options)
    with pytest.raises(InputError, match="left and the right hemisphere"):
        read_images(files, mesh=mesh[0])
    with pytest.raises(InputError, match="vertices and triangles"):
        read_images(files, mesh=files)


def test_cifti_joins_vertices_by_mesh_and_voxels_by_structure(rng, tmp_path):
    def build_voxels(structure, indices):
        voxels = [[index, 0, 0] for index in indices]
        return cifti2.BrainModelAxis(structure, voxel=voxels, affine=AFFINE, volume_shape=(4, 1, 1))

    axis = cifti2.BrainModelAxis.from_surface([0, 2, 5], 6, "cortex_left")
    axis += build_voxels("thalamus_left", [0, 1]) + build_voxels("putamen_left", [2])
    image = cifti2.Cifti2Image(rng.normal(size=(6, 6)), (cifti2.ScalarAxis(list("abcdef")), axis))
    scans = read_images(image, mesh=write_mesh(tmp_path / "lh.white", -30))
    assert list_adjacent_pairs(scans) == {
        ("cortex_left 0", "cortex_left 2"),
        ("thalamus_left 0", "thalamus_left 1"),
    }
    table = tabulate_map([0, 0, 2, 1, 3, 0], scans)
    assert_array_equal(table[["x", "y", "volume_mm3"]], [[16, -10, 128], [-30, 50, np.nan]])

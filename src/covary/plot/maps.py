"""Spatial maps of one value per feature."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.patches import Rectangle

from covary.core.validation import import_optional
from covary.data.spatial.images import get_spaces, get_view_space, to_image
from covary.data.spatial.spaces import Space
from covary.plot.brains.brain_map import BrainMap, build_space_rows
from covary.plot.brains.drawing import compute_map_height, draw_brain_map
from covary.plot.brains.slices import select_cuts
from covary.plot.brains.surfaces import build_surface_panels
from covary.plot.style import BLUE, GREY, INK, fill_steps, format_label, prepare_axes

_RED = "#b3261e"
_COLORMAP = LinearSegmentedColormap.from_list(
    "covary", ["#0b3a6b", BLUE, "#ffffff", _RED, "#67110c"]
)
_MAX_LABEL_COUNT, _MNI_SPACE_CODE = 40, 4
_MAX_FULLY_LABELED_COUNT = 20


def feature_map(
    values: pd.Series,
    like: Any = None,
    view: str | None = None,
    *,
    title: str = "",
    guide: pd.Series | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot slices of a volume, views of a surface, a matrix, or otherwise the features in order.

    Red is positive and blue negative. Zeros and missing values are not drawn. `like` and `view` are
    as for `to_image`. If `guide` is passed, it sets the colour range and the slices instead of
    `values`.
    """
    space = get_view_space(like, view)[0] if get_spaces(like) else None
    values, kind = values.fillna(0.0), space.grid.kind if space else None
    guide = values if guide is None else guide
    limit = float(guide.abs().max()) or 1.0
    ax = prepare_axes(ax, get_map_figure_size(space))
    ax.set_title(title, loc="left")
    if space is not None and kind == "volume":
        _draw_slices(values, guide, space, limit, ax)
    elif space is not None and kind == "matrix":
        _draw_matrix(values, space, limit, ax)
    elif space is not None and _has_mesh(space):
        rows = build_space_rows(space, guide.reindex(values.index))
        draw_brain_map(BrainMap(values.where(values != 0), rows, limit=limit), ax)
    else:
        _draw_feature_profile(values, space, ax)
    return ax


def _has_mesh(space: Space) -> bool:
    return bool(build_surface_panels(space))


def get_map_figure_size(space: Space | None) -> tuple[float, float]:
    """Return the width and height in inches of the map of `space`."""
    if space is not None and _has_mesh(space):
        values = pd.Series(1.0, space.features)
        return 8.4, 0.4 + compute_map_height(BrainMap(values, build_space_rows(space, values)), 8.4)
    sizes = {"matrix": (4.7, 4.0), "volume": (8.4, 1.8)}
    return sizes.get(space.grid.kind if space else "", (8.4, 2.2))


def _draw_slices(values: pd.Series, guide: pd.Series, space: Space, limit: float, ax: Axes) -> None:
    plotting, grid = import_optional("nilearn.plotting", "images", "To draw slices"), space.grid
    image, mask_image = to_image(values, space), to_image(np.ones(len(space.features)), space)
    squares = np.asarray((to_image(guide, space) if guide.any() else mask_image).dataobj) ** 2
    voxels = np.argwhere(squares)
    z_coordinates = (voxels @ image.affine[:3, :3].T + image.affine[:3, 3])[:, 2].round(1)
    weights = squares[tuple(voxels.T)]
    cuts, levels = select_cuts(z_coordinates, weights), np.unique(z_coordinates)
    if len(levels) > len(cuts):
        ax.set_title(f"{len(cuts)} of {len(levels)} slices", loc="right", fontsize=8)
    background = {} if grid.nifti_space_code == _MNI_SPACE_CODE else {"bg_img": mask_image}
    ax.set_axis_off()
    colorbar_axes = ax.inset_axes((0.975, 0.1, 0.012, 0.8))
    ax.figure.colorbar(ScalarMappable(Normalize(-limit, limit), _COLORMAP), colorbar_axes)
    # nilearn positions its slices only once, so the layout must be final before it draws.
    ax.figure.figure.draw_without_rendering()
    left, bottom, width, height = ax.get_position().bounds
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about empty maps and the figure's layout
        display = plotting.plot_stat_map(
            image,
            **background,
            figure=ax.figure,
            axes=(left, bottom, 0.96 * width, height),
            colorbar=False,
            display_mode="z",
            cut_coords=cuts.tolist(),
            cmap=_COLORMAP,
            vmax=limit,
            symmetric_cbar=True,
            threshold=1e-6 * limit,
            black_bg=False,
            resampling_interpolation="nearest",
            annotate=False,
        )
        display.annotate(size=7)
    for cut in display.axes.values() if background else ():
        # Without a template, halves of neighbouring slices could be mistaken for one brain.
        (x_min, x_max), (y_min, y_max) = cut.ax.get_xlim(), cut.ax.get_ylim()
        frame: dict[str, Any] = {
            "fill": False,
            "edgecolor": GREY,
            "linewidth": 0.8,
            "clip_on": False,
        }
        cut.ax.add_artist(Rectangle((x_min, y_min), x_max - x_min, y_max - y_min, **frame))
        for background_image in cut.ax.images[:1]:
            background_image.set(cmap="Greys", clim=(0, 4))


def _draw_matrix(values: pd.Series, space: Space, limit: float, ax: Axes) -> None:
    matrix, names = space.map_to_elements(values, 0).reshape(space.grid.shape), space.grid.names
    image = ax.imshow(matrix, cmap=_COLORMAP, vmin=-limit, vmax=limit, interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, shrink=0.8)
    ticks = np.arange(0, len(names), -(-len(names) // _MAX_LABEL_COUNT))
    labels = [format_label(names[tick], 20) for tick in ticks]
    ax.set_xticks(ticks, labels, rotation=90, fontsize=6.5)
    ax.set_yticks(ticks, labels, fontsize=6.5)
    ax.spines[:].set_visible(True)


def _draw_feature_profile(values: pd.Series, space: Space | None, ax: Axes) -> None:
    """Draw values by index. Vertices of an unknown mesh are grouped by structure."""
    heights, names = values.to_numpy(), values.index
    ticks = np.unique(np.linspace(0, len(values) - 1, 8).round().astype(int))
    if space is not None and not space.is_regional and len(space.grid.shape) < space.grid.size:
        heights, ends = space.map_to_elements(values, 0), np.cumsum(space.grid.shape)
        is_large_structure = np.array(space.grid.shape) > 0.08 * space.grid.size
        ticks = (ends - np.array(space.grid.shape) // 2)[is_large_structure]
        names = pd.Index(np.repeat(space.grid.names, space.grid.shape))
        for end in ends[:-1]:
            ax.axvline(end, color=GREY, linewidth=0.6)
    edges = np.arange(len(heights) + 1, dtype=np.float64) - 0.5
    for signed_part, color in ((np.maximum(heights, 0), _RED), (np.minimum(heights, 0), BLUE)):
        fill_steps(ax, signed_part, edges, color).set_rasterized(len(heights) > 1_000)
    ax.axhline(0, color=INK, linewidth=0.6)
    has_names = space is None or space.is_regional
    is_fully_labeled = has_names and len(heights) <= _MAX_FULLY_LABELED_COUNT
    if is_fully_labeled:
        ticks = np.arange(len(heights))
    elif has_names:  # label the largest values, without overlaps
        ticks = np.zeros(0, int)
        for index in np.argsort(-np.abs(heights), kind="stable")[:100]:
            if heights[index] and np.all(np.abs(ticks - index) > len(heights) / 9):
                ticks = np.append(ticks, index)
    labels = [format_label(names[tick], 30) for tick in ticks]
    rotation = 20 if is_fully_labeled else 12
    ax.set_xticks(
        ticks, labels, fontsize=7.5, rotation=rotation, ha="right", rotation_mode="anchor"
    )
    ax.set_xlim(edges[0], edges[-1])

"""Convert the JSON of a format-1 model file to format 2. The arrays keep their indices.

Format 1 stored the class, field and attribute names of the release that wrote it. Those names
appear here as string literals, and must not follow any later renaming of the code.
"""

from typing import Any

type _Names = dict[str, str]
"""The format-2 name of each format-1 field."""

_VALUES: dict[str, tuple[str, _Names]] = {
    "array": ("array", {"number": "index"}),
    "float": ("float", {}),
    "tuple": ("tuple", {}),
    "range": ("range_index", {"bounds": "range"}),
    "index": ("index", {}),
    "series": ("series", {}),
    "frame": ("frame", {}),
    "table": ("mixed_frame", {"parts": "data"}),
    "interval": ("interval", {}),
    "time": ("timestamp", {}),
    "labels": ("object_array", {}),
    "sparse": ("sparse_matrix", {"at": "coordinates"}),
    "Bounds": ("bounds", {"lb": "lower", "ub": "upper"}),
    "LinearConstraint": ("linear_constraint", {"A": "matrix", "lb": "lower", "ub": "upper"}),
    "NonlinearConstraint": (
        "nonlinear_constraint",
        {"fun": "function", "lb": "lower", "ub": "upper"},
    ),
    "UnsavedFunction": ("function", {}),
}
"""By format-1 type: the format-2 `$type`, and the fields whose names differ."""

_RECORDS: dict[str, _Names] = {
    "Grid": {"code": "nifti_space_code", "xml": "cifti_header", "directed": "is_directed"},
    "Space": {
        "assignment": "feature_indices",
        "features": "feature_names",
        "regional": "is_regional",
    },
    "Scores": {"bounds": "column_offsets"},
    "Expansion": {
        "shares": "level_fractions",
        "states": "transform_states",
        "categories": "term_levels",
        "names": "column_names",
    },
    "Coding": {
        "numbers": "numeric_confounds",
        "constant": "constant_confounds",
        "levels": "level_fractions",
        "expansion": "formula",
        "n_subjects": "subject_count",
    },
    "Effect": {"means": "confound_means", "slopes": "coefficients"},
    "EarlyRemoval": {"effect": "confound_effect", "grid": "rounding_steps"},
    "RowSteps": {
        "dropped": "is_dropped",
        "scores": "quantile_map",
        "effect": "confound_effect",
        "gains": "scale_factors",
        "filler": "imputation_loadings",
    },
    "ConfoundSteps": {
        "coding": "input_coding",
        "scores": "quantile_map",
        "graded": "nonbinary_confounds",
        "centres": "square_centers",
    },
    "LearnedView": {
        "name": "view_name",
        "columns": "feature_names",
        "early": "rank_residualization",
        "ordered": "order_statistics",
        "confounds": "confound_effect",
        "gains": "scale_factors",
        "lone": "unlisted_private_feature_count",
    },
    "ScanScaling": {
        "kind": "method",
        "used": "is_used",
        "covered": "is_covered",
        "profile": "mean_profile",
        "lone": "private_feature_count",
    },
    "Offset": {"confounds": "confound_effect"},
    "Landmarks": {"view": "view_name", "settings": "kernel_parameters", "least": "feature_minima"},
}
"""By format-1 class: the fields whose names differ in its record."""

_STATES: dict[str, _Names] = {
    "prepare": {"learned_": "views", "components_": "components"},
    "linear": {
        "learned_": "views",
        "n_subjects_": "subject_count",
        "n_components_": "mode_count",
        "n_features_in_": "input_feature_count",
        "_weights": "weights",
        "_variances": "variate_variances",
        "_overlaps": "predictor_correlations",
        "_spreads": "feature_standard_deviations",
        "_flat_target": "is_target_vector",
    },
    "spectral": {
        "forced_": "is_degenerate",
        "canonical_roots_": "canonical_roots",
        "freedom_": "residual_dof",
        "parametric_obstacle_": "parametric_unsupported_reason",
    },
    "iterative": {"forced_": "is_degenerate"},
    "bayesian": {"_evidence": "evidence_weights", "_information": "precisions"},
    "nonlinear": {"_axes": "input_axes", "_offsets": "variate_adjustments"},
    "kernel": {"_landmarks": "landmarks", "_duals": "dual_coefficients"},
    "deep": {
        "_gains": "input_scale_factors",
        "_states": "network_parameters",
        "_custom": "custom_network_views",
        "_duals": "output_weights",
    },
    "tuned": {"best_estimator_": "best_estimator"},
    "marker": {
        "view_": "view_name",
        "features_": "feature_names",
        "space_": "space",
        "n_subjects_": "subject_count",
        "n_features_in_": "input_feature_count",
        "_scaling": "scan_scaling",
        "_weights": "weights",
        "_origin": "score_mean",
        "_spread": "score_standard_deviation",
        "_line": "outcome_coefficients",
    },
    "temporal": {"_scaling": "scaling"},
    "cleaner": {
        "channels_": "channel_names",
        "sfreq_": "sampling_frequency",
        "highpass_": "highpass_frequency",
        "notches_": "notch_frequencies",
    },
    "source_separation": {"bandwidth_": "bandwidth"},
    "reference_cleaner": {"references_": "reference_names"},
    "lagged": {"channels_": "channel_names"},
}
"""By state kind: its attributes. In this order, a kind takes them if all of them remain."""

_DEFAULTS: dict[str, dict[str, Any]] = {
    "series": {"name": None},
    "Grid": {"is_sparse": False},
    "Space": {"is_zero_missing": False},
    "Scores": {"subject_counts": None, "is_pooled": False},
    "Expansion": {"recoded_confounds": []},
    "Coding": {"terms": [], "constant_term_indices": []},
    "Effect": {"level_effects": None},
    "LearnedView": {
        "space": None,
        "unlisted_private_feature_count": 0,
        "is_smoothed": False,
        "repeat_counts": None,
        "private_feature_baselines": {},
        "public_variant": None,
    },
    "ScanScaling": {
        "adjustment": None,
        "max_distance": {"$type": "float", "text": "inf"},
        "confound_ranges": {},
    },
    "linear": {"row_digests": None},
    "spectral": {"null_moments": "the model was saved in format version 1"},
    # A mean of 0 errs towards a higher specificity at a new site.
    "marker": {"row_digests": None, "held_out_control_mean": 0.0},
}
"""By format-1 type or state kind: the fields that some or all format-1 files lack."""

_SERIES_NAMES = {"pattern_": "pattern", "z_map_": "z", "t_map_": "t"}


def migrate_estimator(tree: dict[str, Any]) -> dict[str, Any]:
    """Return the JSON of the `EstimatorRecord` that corresponds to a format-1 estimator."""
    attributes = {
        name: migrate_estimator(value) if name == "best_estimator_" else _migrate_value(value)
        for name, value in zip(tree["state"]["keys"], tree["state"]["values"], strict=True)
    }
    state = []
    for kind, names in _STATES.items():
        if names.keys() <= attributes.keys():
            fields = {new_name: attributes.pop(name) for name, new_name in names.items()}
            state.append({"kind": kind, **_reshape_state(kind, fields)})
    for attribute, series_name in _SERIES_NAMES.items():
        if attributes.get(attribute):
            attributes[attribute]["name"] = series_name
    if tree["type"] == "LaggedCCA":
        attributes["line_frequencies_"] = {"$type": "tuple", "items": []}
    return _migrate_constructor(tree) | {"attributes": attributes, "state": state}


def _migrate_constructor(tree: dict[str, Any]) -> dict[str, Any]:
    parameters = _migrate_value(tree["settings"])
    if tree["type"] == "LaggedCCA":  # it was fitted with any line noise, and must score with it
        parameters["remove_line_noise"] = False
    return {"class_name": tree["type"], "module_name": None, "parameters": parameters}


def _reshape_state(kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Return the renamed `fields` with the structure of the state record `kind`."""
    match kind:
        case "linear":
            # Format 1 keyed these matrices by the names of all other views.
            views, matrices = list(fields["views"]), fields["predictor_correlations"]
            fields["predictor_correlations"] = {
                target: matrices[" + ".join(view for view in views if view != target)]
                for target in views
            }
        case "temporal":
            pairs = fields.pop("scaling")
            for index, name in enumerate(("means", "scale_factors")):
                fields[name] = {view: pair["items"][index] for view, pair in pairs.items()}
        case "lagged":
            stimulus, response = fields["channel_names"]
            fields = {"stimulus_channel_names": stimulus, "response_channel_names": response}
    return fields | _DEFAULTS.get(kind, {})


def _migrate_value(tree: Any) -> Any:
    if isinstance(tree, list):
        return list(map(_migrate_value, tree))
    if not isinstance(tree, dict):
        return tree
    if "state" in tree:
        return {"$type": "estimator", **_migrate_constructor(tree)}
    type_name = tree["type"]
    fields = {name: _migrate_value(field) for name, field in tree.items() if name != "type"}
    if type_name == "Filler":
        return fields["factors"]
    if type_name == "dict":
        if all(isinstance(key, str) and key != "$type" for key in fields["keys"]):
            return dict(zip(fields["keys"], fields["values"], strict=True))
        return {"$type": "mapping", **fields}
    if type_name in _RECORDS:
        names = _RECORDS[type_name]
    else:
        fields["$type"], names = _VALUES[type_name]
    renamed_fields = {names.get(name, name): field for name, field in fields.items()}
    return _DEFAULTS.get(type_name, {}) | renamed_fields

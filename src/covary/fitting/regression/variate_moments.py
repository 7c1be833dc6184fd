"""The covariances of a regression's variates, from the products that its solver has computed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from covary.backend.arrays import Floats
from covary.fitting.mode_arrays import VARIATES
from covary.fitting.protocol import Fit
from covary.samples.moments import MomentSample
from covary.samples.protocol import Block


@dataclass(frozen=True)
class VariateMoments(MomentSample):
    """What the loadings and correlations of one fit require, without a pass over the features."""

    feature_variances: Mapping[Block, Floats]

    @classmethod
    def from_fit(cls, fit: Fit) -> Self:
        """Build it for a fit whose axes are the features of both views."""
        sample, components = fit.train.prepared.features, fit.solution.regression
        assert components is not None
        predictors, targets = views = fit.train.view_names
        scores, target_scores = ((view, VARIATES) for view in views)
        directions = fit.solution.coefficients[targets]
        sample = sample.project_block(targets, directions, target_scores)
        target_covariances = components.target_loadings * components.variances
        covariances: dict[tuple[Block, Block], Floats] = {
            (predictors, scores): components.loadings * components.variances,
            (predictors, target_scores): (directions.T @ components.cross).T,
            (targets, scores): target_covariances,
            (targets, target_scores): sample.compute_covariance(targets, target_scores),
            (scores, scores): np.diag(components.variances),
            (scores, target_scores): target_covariances.T @ directions,
            (target_scores, scores): directions.T @ target_covariances,
            (target_scores, target_scores): sample.compute_covariance(target_scores, target_scores),
        }
        variances: dict[Block, Floats] = {view: sample.compute_variances(view) for view in views}
        return cls(sample.subject_count, sample.means, {}, covariances, variances)

    def compute_variances(self, block: Block) -> Floats:
        if block in self.feature_variances:
            return self.feature_variances[block]
        return np.diagonal(self.covariances[block, block])

"""The likelihood estimator. docs/poses.md describes the method."""

from cryorient.poses.distribution import PoseDistribution
from cryorient.poses.likelihood.estimator import LikelihoodEstimator

__all__ = ["LikelihoodEstimator", "PoseDistribution"]

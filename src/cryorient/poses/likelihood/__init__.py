"""The likelihood estimator. docs/poses.md describes the method."""

from cryorient.poses.likelihood.estimator import LikelihoodEstimator, PoseDistribution

__all__ = ["LikelihoodEstimator", "PoseDistribution"]

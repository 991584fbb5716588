"""Estimators of poses, and the scoring of their predictions."""

"""Molecules, and noisy images of them with known poses."""

"""Expectation-maximisation: alignment and reconstruction by turns."""

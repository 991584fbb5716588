"""The point group of particles or of a map."""

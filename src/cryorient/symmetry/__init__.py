"""Maps with no reference, and the point group of particles or of a map."""

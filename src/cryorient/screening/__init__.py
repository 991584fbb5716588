"""Many data sets of one molecule, each mapped and compared with one model."""

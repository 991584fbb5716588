"""Density maps: slices, FSC, masks, filters and symmetry."""

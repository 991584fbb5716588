"""Maps: projection, back-projection, Fourier shell correlation, masks and simulation."""

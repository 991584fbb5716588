"""Image formation: sampling grids, the CTF and aberrations, and samples of the Fourier plane."""

from cryorient.imaging.aberrations import Aberrations
from cryorient.imaging.ctf import Ctf
from cryorient.imaging.grid import Grid, distance_from_centre, resample, soft_edge

__all__ = ["Aberrations", "Ctf", "Grid", "distance_from_centre", "resample", "soft_edge"]

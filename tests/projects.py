"""Particle files for tests, written without the product's writers."""

from dataclasses import dataclass
from pathlib import Path

import mrcfile
import numpy as np
import pandas as pd
import starfile
from scipy.spatial.transform import Rotation

import cryorient

ANGLES = ["rlnAngleRot", "rlnAngleTilt", "rlnAnglePsi"]
ORIGINS = ["rlnOriginXAngst", "rlnOriginYAngst"]
DEFOCUS = ["rlnDefocusU", "rlnDefocusV", "rlnDefocusAngle"]
MICROSCOPE = ["rlnVoltage", "rlnSphericalAberration", "rlnAmplitudeContrast"]
ABERRATIONS = {
    "beam tilt": {"rlnBeamTiltX": 40.0, "rlnBeamTiltY": -60.0},
    "odd Zernike": {"rlnOddZernike": "[2003,-3005,2000,1000,-1500,2500]"},
    "even Zernike": {"rlnEvenZernike": "[0.1,60,-20,-80,9000,30,10,-40,-7000]"},
    "magnification": {
        "rlnMagMat00": 1.04,
        "rlnMagMat01": 0.03,
        "rlnMagMat10": -0.01,
        "rlnMagMat11": 0.97,
    },
}


TREATMENTS = {"rlnCtfDataArePhaseFlipped": np.sign, "rlnCtfDataAreCtfPremultiplied": np.asarray}


def block_text(name, table):
    labels = "".join(f"_{label} #{i}\n" for i, label in enumerate(table.columns, 1))
    rows = "".join(" ".join(map(str, row)) + "\n" for row in table.itertuples(index=False))
    return f"\ndata_{name}\n\nloop_\n{labels}{rows}"


def write_stack(path, images, pixel_size=0.0):
    path.parent.mkdir(parents=True, exist_ok=True)
    with mrcfile.new(path, np.ascontiguousarray(images), overwrite=True) as stack:
        stack.set_image_stack()
        stack.voxel_size = pixel_size


def correlation(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


def map_of(source, **options):
    return cryorient.reconstruct(source, **{"symmetry": "C1", **options}).map.density


def assert_same_map(actual, expected, tolerance=1e-3):
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


@dataclass
class Project:
    """Two tables and their images. Edit them, then call `write`."""

    folder: Path
    optics: pd.DataFrame
    rows: pd.DataFrame
    images: np.ndarray

    @classmethod
    def from_entry(cls, entry, folder, count):
        tables = starfile.read(entry / "particles_1.star")
        images = mrcfile.read(entry / "particles_1.mrcs")[:count].copy()
        project = cls(folder, tables["optics"], tables["particles"][:count].copy(), images)
        project.store_images()
        return project

    @property
    def pixel_size(self):
        return float(self.optics.rlnImagePixelSize.iloc[0])

    @property
    def rotations(self):
        return Rotation.from_euler("ZYZ", self.rows[ANGLES].to_numpy(copy=True), degrees=True)

    def store_images(self, name="stack.mrcs", rows=slice(None), images=None, **header):
        """Put some rows' images in a stack, and point those rows at it."""
        images = self.images[rows] if images is None else images
        write_stack(self.folder / name, images, **header)
        names = [f"{i + 1:06d}@{name}" for i in range(len(images))]
        self.rows.loc[self.rows.index[rows], "rlnImageName"] = names

    def add_group(self, rows, **optics):
        """Move some rows to a new optics group."""
        number = len(self.optics) + 1
        group = self.optics[:1].assign(
            rlnOpticsGroup=number, rlnOpticsGroupName=f"g{number}", **optics
        )
        self.optics = pd.concat([self.optics, group], ignore_index=True)
        self.rows.loc[self.rows.index[rows], "rlnOpticsGroup"] = number

    def filtered_by_ctf(self, treat):
        """The images times `treat(CTF)`."""
        ctf, box = cryorient.read_particles(self.write()).ctf, self.images.shape[-1]
        k = np.array(np.meshgrid(*[np.fft.fftfreq(box, self.pixel_size)] * 2)).reshape(2, -1)
        factor = treat(ctf.evaluate(k)).reshape(self.images.shape)
        return np.fft.ifft2(np.fft.fft2(self.images) * factor).real.astype(np.float32)

    def text(self):
        return block_text("optics", self.optics) + block_text("particles", self.rows)

    def text_of_relion_3_0(self, block=""):
        rows = self.rows.drop(columns=["rlnOpticsGroup", *ORIGINS]).assign(
            rlnOriginX=self.rows.rlnOriginXAngst / self.pixel_size,
            rlnOriginY=self.rows.rlnOriginYAngst / self.pixel_size,
            rlnDetectorPixelSize=14.0,
            rlnMagnification=14e4 / self.pixel_size,
            **self.optics[MICROSCOPE].iloc[0],
        )
        return block_text(block, rows)

    def write(self, text=None, name="particles.star"):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((self.text() if text is None else text).encode())
        return path

    def cryosparc_fields(self, binning=1):
        """The particles as cryoSPARC has them, from a job that binned them."""
        rows, n = self.rows, len(self.rows)
        numbers, stacks = zip(*rows.rlnImageName.str.split("@"), strict=True)
        floats = {
            "blob/psize_A": np.full(n, self.pixel_size),
            "blob/sign": np.full(n, -1),
            "ctf/df1_A": rows.rlnDefocusU,
            "ctf/df2_A": rows.rlnDefocusV,
            "ctf/df_angle_rad": np.radians(rows.rlnDefocusAngle),
            "ctf/accel_kv": np.full(n, 300),
            "ctf/cs_mm": np.full(n, 2.7),
            "ctf/amp_contrast": np.full(n, 0.1),
            "alignments3D/pose": self.rotations.as_rotvec(),
            "alignments3D/shift": rows[ORIGINS] / (binning * self.pixel_size),
            "alignments3D/psize_A": np.full(n, binning * self.pixel_size),
        }
        return {
            # Neighbours this large are one number as floats.
            "uid": np.arange(n, dtype=np.uint64) + np.uint64(2**64 - 1 - n),
            "blob/path": np.array([f">{stack}".encode() for stack in stacks]),
            "blob/idx": np.array(numbers, np.uint32) - 1,
            **{name: np.asarray(values, np.float32) for name, values in floats.items()},
        }


def write_cs(path, fields, rows=slice(None)):
    records = np.empty(len(fields["uid"]), [(k, v.dtype, v.shape[1:]) for k, v in fields.items()])
    for name, values in fields.items():
        records[name] = values
    with path.open("wb") as file:
        np.save(file, records[rows])
    return path

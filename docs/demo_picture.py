"""Draw the README's picture: python docs/demo_picture.py cryorient-demo"""

import json
import sys
from pathlib import Path

import mrcfile
from matplotlib.figure import Figure

demo = Path(sys.argv[1])
ligand = json.loads((demo / "screen/summary.json").read_text())[1]
level = ligand["peak_voxel"][2]
panels = {
    "A particle": mrcfile.read(demo / "entry/particles_0.mrcs")[0],
    "A class average": mrcfile.read(demo / "classes/classes.mrcs")[2],
    "C3 map, from picks alone": mrcfile.read(demo / "solve/half1.mrc").sum(axis=0),
    "Map from predicted poses": mrcfile.read(demo / "map_predicted.mrc").sum(axis=0),
    "Ligands in a screen": mrcfile.read(demo / "screen" / ligand["folder"] / "difference.mrc")[
        level
    ],
}
figure = Figure((10, 2.25), layout="constrained")
for axes, (title, image) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
    axes.imshow(image, cmap="gray", origin="lower")
    axes.set_title(title, fontsize=10)
    axes.set_axis_off()
figure.savefig(Path(__file__).with_name("demo.png"), dpi=90)

"""Run ASPIRE's class averaging in its own environment, and print how long the neighbours took.

python aspire_classify.py PARTICLES.star NEIGHBOURS AVERAGES OUTPUT.npz
"""

import sys
import time

start = time.perf_counter()

import numpy as np  # noqa: E402
from aspire.classification import BFTAverager2D, RIRClass2D  # noqa: E402
from aspire.source import RelionSource  # noqa: E402

star, neighbours, averages, output = sys.argv[1:]
source = RelionSource(star).downsample(64)
if source.has_metadata("_rlnDefocusU"):
    source = source.phase_flip()
source = source.cache()
classifier = RIRClass2D(source, n_nbor=int(neighbours) + 1)
index, mirror, _ = classifier.classify()
seconds = time.perf_counter() - start

# Its first neighbour is the image itself. The neighbours carry no angle until they are averaged.
found = {"index": index[:, 1:], "mirror": mirror[:, 1:]}
if count := int(averages):
    averager = BFTAverager2D(classifier.pca_basis.basis, source)
    found["averages"] = averager.average(index[:count], mirror[:count]).asnumpy()
np.savez(output, **found)
print(seconds)

"""Tell bright particles from dark ones."""

import numpy as np

from cryorient.arrays import Array
from cryorient.imaging import distance_from_centre

RINGS = 8
# A ring around a centre of the other sign may be a hollow particle or a fringe, so it
# must win by more.
DOMINANCE = 1.6
STANDARD_ERRORS_TO_DECIDE = 4.0


def estimate_contrast_sign(images: Array) -> int | None:
    """+1 if the particles in (n, box, box) images are bright, -1 if dark, None if it is unclear.

    Averaged over images, a picked particle is a blob or a ring, and the CTF surrounds it with a
    weaker fringe of the other sign. So the sign is that of the ring that stands out most from the
    image's edge, provided that it stands clear of the noise and of every opposite ring.
    """
    if len(images) < 5:
        return None
    box = images.shape[-1]
    # The innermost ring is twice as wide, to hold enough pixels. The last is the background.
    ring = np.clip(distance_from_centre(box, 2) * (2.2 * RINGS / box), 1, RINGS).astype(int).ravel()
    members = (ring[:, None] == np.unique(ring)).astype(np.float32)
    pixels = images.reshape(len(images), -1)
    means = pixels @ (members / members.sum(axis=0)) / pixels.std(axis=1, keepdims=True)
    excess = means[:, :-1] - means[:, -1:]
    level = excess.mean(axis=0)
    error = excess.std(axis=0, ddof=1) / np.sqrt(len(images))
    margin = STANDARD_ERRORS_TO_DECIDE * (1 + 5 / len(images)) * error  # Student's t, roughly
    for sign in (1, -1):
        inside_its_fringe = np.argmax(sign * level) < np.argmin(sign * level)
        opposite = max(np.max(-sign * level), 0) * (1 if inside_its_fringe else DOMINANCE)
        if np.max(sign * level - margin) > opposite:
            return sign
    return None

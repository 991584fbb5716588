"""Sizes past which a job is refused. docs/inputs.md lists them for users."""

MIN_BOX = 8
MAX_BOX = 2048
MAX_PARTICLES = 50_000_000
MAX_SYMMETRY_FOLD = 360
MAX_GRID_ORDER = 5
MIN_IMAGES_TO_CLASSIFY = 100
MIN_PARTICLES_FOR_A_MODEL = 20
MIN_PARTICLES_FOR_3D_CLASSES = 200
MAX_NEIGHBOURS = 500
MAX_CLASSES = 1000
# No angle, length or weight in a table is as large as this, and its square fits in float32.
MAX_MAGNITUDE = 1e9

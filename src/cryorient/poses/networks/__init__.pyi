from .augmentation import Augmentation as Augmentation
from .estimator import NetworkEstimator as NetworkEstimator
from .image2sphere import Architecture as Architecture
from .image2sphere import Image2Sphere as Image2Sphere
from .presets import Image2SphereEstimator as Image2SphereEstimator
from .settings import Hardware as Hardware
from .settings import Training as Training

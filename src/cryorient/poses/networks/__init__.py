"""Neural pose estimators: Image2Sphere, and any `torch.nn.Module`. They need the `neural` extra."""

import lazy_loader

from cryorient.compute.extras import require_neural_extra

require_neural_extra("torch", "timm", "lightning")
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

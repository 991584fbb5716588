"""Neural pose estimators: Image2Sphere, and any `torch.nn.Module`. They need the `neural` extra."""

import lazy_loader

from cryorient.compute.extras import require_extra

require_extra("neural", "torch", "timm", "lightning")
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""The CESPED benchmark: its entries, its data set class, and its way of scoring predictions."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

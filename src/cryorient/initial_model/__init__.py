"""A first map from particles with no poses."""

"""From images with poses to maps."""

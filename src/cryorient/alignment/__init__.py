"""From images and reference maps to posteriors over poses."""

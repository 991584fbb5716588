"""Class averaging with no reference. Each stage is a function of its own; see docs/classes.md."""

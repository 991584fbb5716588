"""Self-contained HTML reports, made from result objects."""

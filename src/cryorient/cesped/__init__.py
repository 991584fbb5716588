"""The CESPED benchmark: its entries, and its way of scoring predictions."""

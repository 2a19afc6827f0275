"""GaLore's two matrix products."""

"""GaLore's residual, between the Adam update and the back-projection."""

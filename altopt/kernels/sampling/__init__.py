"""The row norms, draws and gathers of a sampled backward pass."""

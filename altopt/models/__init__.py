"""Reading a model: its kinds of layer, its matrices and their roles, and targets. And standing in for a `forward`."""

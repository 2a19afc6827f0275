"""The rows of `altopt compare`: one module for each family, with a list `METHODS`."""

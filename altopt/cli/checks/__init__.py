"""The workloads of `altopt check`: one module for each family, with a list `CHECKS`."""

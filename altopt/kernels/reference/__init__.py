"""Plain PyTorch: the fallback, and the oracle for the other backends."""

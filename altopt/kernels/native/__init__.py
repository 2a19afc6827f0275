"""The `cpp` and `cuda` backends: hand checked jobs to the compiled modules."""

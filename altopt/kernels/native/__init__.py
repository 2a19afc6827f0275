"""The compiled modules of the `cpp` and `cuda` backends are installed here."""

"""What all optimizers share: the base class, saved state, shards, and stepping during backward. Private."""

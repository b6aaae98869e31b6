"""The ways to advance a pack by an epoch, and the lowering that compiled ones start from."""

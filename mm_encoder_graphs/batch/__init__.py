"""The `encode` job: find inputs, prefetch and decode, encode, write in the background, resume."""

"""Measure the encoder beside its peers and the hardware's limit. Nothing here is public API."""

"""The data-set job: find the inputs, decode ahead, encode, write behind, and resume."""

"""One vision tower for every family. It knows nothing of graphs or checkpoints."""

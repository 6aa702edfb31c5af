"""Choose and check each graph's kernels, and record the tower once for each capacity."""

"""transformers as the reference: its tower, the bounds, and the comparison with ours."""

"""Time kernel candidates on this GPU, choose among them, and read and write the tables."""

"""The tower's operations. Each writes into memory that it is given, and has a torch reference."""

"""What was recorded: append-only tables and the tensor store. Private."""

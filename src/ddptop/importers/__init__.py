"""What other tools have written, as ticks."""

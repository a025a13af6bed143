"""One rule per file. Each is a pure function from a snapshot to findings."""

"""All that runs inside a rank or worker. It needs the standard library and torch, nothing else."""

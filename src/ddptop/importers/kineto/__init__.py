"""Turns torch.profiler traces into ticks."""

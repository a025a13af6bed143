"""Starts a job with the probe, and stands by it without being noticed."""

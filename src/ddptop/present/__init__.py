"""Snapshots and findings as text, JSON and exports."""

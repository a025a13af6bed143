"""Ticks on disk. docs/recording.md specifies the format."""

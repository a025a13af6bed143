"""The report as one HTML file, which needs no network and no server."""

GENERATOR = '<meta name="generator" content="ddptop">'  # by which a later run knows the file for its own

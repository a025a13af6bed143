"""What the parts of ddptop say to each other. Standard library only, as the probe imports it."""

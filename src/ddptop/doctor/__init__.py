"""What works on this host, and a job with known delays to check the figures on."""

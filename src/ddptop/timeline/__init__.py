"""One cursor over live, recorded or imported ticks."""

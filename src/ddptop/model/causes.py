"""The kinds of lost time whose removal the model simulates. Summaries hold these numbers: only append."""

INPUT = 0  # every wait for data
RESTART = 1  # of those, the waits for an epoch's first batch
PAUSE = 2  # the host's own code
GC = 3
COMPILE = 4
STRAGGLE = 5  # compute beyond what the other ranks took
IMBALANCE = 6  # compute beyond the mean, where the larger batch took longer
TRANSFER = 7
EXTRA_SYNC = 8  # of that, gradient syncs that no_sync would have saved
DATA_PARALLEL = 9
COUNT = 10

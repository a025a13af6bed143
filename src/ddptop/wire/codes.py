"""Small integers that stand for phases, collectives and states. Recordings hold them: only append."""

# What a rank is doing. Each indexes a span's durations.
HOST = 0
DATA = 1
EPOCH_START = 2  # waiting for data, but for an iterator's workers and first batch, or for their shutdown
FORWARD = 3
BACKWARD = 4
OPTIMIZER = 5
BLOCKED = 6  # in a collective
GC = 7
COMPILE = 8
SCATTER = 9  # this and the next two are nn.DataParallel's own work
REPLICATE = 10
GATHER = 11
GPU_WORK = 12  # launched outside the phases above: copies, clipping, an EMA. In spans only.
PHASE_NAMES = (
    "host", "data", "data", "forward", "backward", "optimizer", "collective", "gc", "compile",
    "scatter", "replicate", "gather", "other GPU work",
)  # fmt: skip
PHASES = len(PHASE_NAMES)
DATA_PHASES = (DATA, EPOCH_START)
COMPUTE_PHASES = (FORWARD, BACKWARD, OPTIMIZER)
HOST_PHASES = (HOST, GC, COMPILE)
DATA_PARALLEL_PHASES = (SCATTER, REPLICATE, GATHER)

# Sync points. The ring holds the index; samples hold the name.
OPS = (
    "", "gradients", "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier",
    "broadcast", "buffers", "reduce", "gather", "scatter", "setup", "rendezvous", "send", "recv", "wait",
)  # fmt: skip
# A rank can leave these before every other rank has arrived.
ROOTED_OPS = frozenset({"broadcast", "buffers", "reduce", "gather", "scatter", "setup"})
# These have no sequence number that the whole group shares.
UNMATCHED_OPS = frozenset({"rendezvous", "send", "recv", "wait"})
MESSAGE_OPS = frozenset({"send", "recv"})
FOLDED_OPS = frozenset({"all_reduce", "all_gather", "reduce_scatter", "all_to_all"})
DENSE = 16  # so many of those in one group and step are folded, and on a GPU may be only counted
TAG_SHIFT = 40  # a message's number has its count below this bit, and its tag above

ENDED_HUNG = 75  # the exit code under --end-hung-after: EX_TEMPFAIL, try again
WENT_ON = 2  # steps and batches after an error, which show that it was caught; the call that failed may count as one
ENDED_BY_OTHERS = (-15, -2, -1, -10, -12, 143, 130, ENDED_HUNG)  # exit codes; schedulers warn with the USR signals
PAUSE_FLOOR_US = 3000  # shorter gaps on the host are any loop's overhead, or the scheduler's

# Span flags.
PROFILED = 1  # slowed by a torch.profiler window of ours
MERGED = 2  # stands for several spans, as the ring overflowed
UNFINISHED = 4  # the process ended while its GPU was at work on something that no event has named
LAUNCH = 8  # its sync is only begun here, and a later span may wait for it
JOINED = 16  # its sync is waited for together with the next span's, which has the time
FOLDED = 32  # stands for the work around many collectives, in which the host made no pause
INSPECTED = 64  # slowed, as the probe looked at each call of a torch function
BETWEEN_CELLS = 128  # its host time is the wait for a notebook's next cell
DISTURBED = PROFILED | MERGED | UNFINISHED | INSPECTED

COMPILED = "(compiled)"  # in place of the torch function that a host is in

# What a DataLoader worker is doing.
STARTING = 0
IDLE = 1
FETCHING = 2
DONE = 3
DEAD = 4
UNKNOWN = 5
WORKER_STATES = ("starting", "idle", "fetching", "done", "dead", "unknown")

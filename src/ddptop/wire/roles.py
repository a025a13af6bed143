"""What a stack shows a rank to be doing, where its phase does not tell. Recordings hold these names."""

# In host time.
CODE = "code"  # none of those below
INPUT = "input"  # making what the model is called with
THREAD = "thread"  # waiting for a thread or process that makes it
LOADER = "loader"  # waiting for a thread that iterates over a DataLoader
UNFED = "unfed"  # waiting for input that no thread or child process is at work on
ENGINE = "engine"  # in a library's own backward() or step()
EVALUATION = "evaluation"  # in a loop that runs the model and trains nothing
ROLLOUT = "rollout"  # in such a loop, whose results are trained on
GENERATION = "generation"  # in a library's generate(), between the calls of the model
REWARD = "reward"  # in a reward function
IDLE = "idle"  # waiting for work, as for a request or a notebook's next cell
PICKLING = "pickling"  # for a collective on objects
BACKGROUND = "background"  # waiting for a thread or process that makes no input
INPUTS = (INPUT, THREAD, LOADER, UNFED)
PAUSES = (CODE, EVALUATION, ROLLOUT, GENERATION, REWARD, PICKLING, BACKGROUND)
ON_HOST = (*INPUTS, *PAUSES, ENGINE, IDLE)

LOSS = "loss"  # by the source alone: between the call of the model and backward, which is compute

# What a stall outside the training loop waits for.
REQUEST = "request"  # to a server of the rank's
LOCK = "lock"
NATIVE_CODE = "native"  # that sleeps with the GIL held

# In a collective.
METRICS = "metrics"  # Lightning syncs what was logged, long after the line that logged it

# In a DataLoader.
SAMPLER = "sampler"
HANDOVER = "handover"  # taking in a batch that a worker has finished
LOADING = "loading"  # fetching, or waiting for a worker that is
IN_LOADER = (SAMPLER, HANDOVER, LOADING)

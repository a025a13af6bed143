"""One process that breaks the probe's hooks under it, or a private API before the probe looks for it."""

import sys

if sys.argv[1] == "api":
    from _ddptop.probe import imports

    def rename():
        ddp = sys.modules["torch.nn.parallel.distributed"].DistributedDataParallel
        del ddp._sync_buffers

    imports.after_import("torch.nn.parallel.distributed", rename)

    def count_calls():
        module = sys.modules["torch.nn.modules.module"].Module
        module.__call__ = lambda self, batch, call=module.__call__: calls.append(1) or call(self, batch)

    calls = []
    imports.after_import("torch.nn.modules.module", count_calls)

import torch

if sys.argv[1] == "hooks":
    from _ddptop.probe.rank import Rank


torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step, batch in enumerate(torch.utils.data.DataLoader(torch.randn(12, 4))):
    if step == 5 and sys.argv[1] == "hooks":
        Rank.switch = lambda *arguments: 1 / 0
    model(batch).sum().backward()
    optimizer.step()
print(model.weight.tolist())
assert sys.argv[1] != "api" or len(calls) == 12, "a Module.__call__ that the probe does not know was passed over"

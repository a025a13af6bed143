"""A GAN's order, in which an optimizer steps between a forward and its backward, and a loss that no module computes."""

import pytest
from harness import python

JOB = """
import time, torch
from torch import nn

class Slow(torch.autograd.Function):
    forward = staticmethod(lambda context, tensor: tensor.clone())
    backward = staticmethod(lambda context, gradient: time.sleep(0.06) or gradient)

class Generator(nn.Linear):
    def forward(self, noise):
        return Slow.apply(super().forward(noise))

def penalty(score):
    time.sleep(0.02)
    return score.sum()

def log():
    time.sleep(0.04)

generator, critic = Generator(4, 4), nn.Linear(4, 1)
of_generator, of_critic = (torch.optim.SGD(each.parameters(), 0) for each in (generator, critic))
for noise in torch.utils.data.DataLoader(torch.ones(10_000, 4)):
    fake = generator(noise)
    penalty(critic(fake.detach())).backward()
    of_critic.step()
    score = critic(fake)
    loss = penalty(score)
    loss.backward()
    of_generator.step()
    log()
"""


def test_the_generator_keeps_its_backward_and_the_loss_is_no_host_time(sandbox):
    (sandbox.folder / "gan.py").write_text(JOB)
    sandbox.start(python("gan.py"))
    report = sandbox.report_when(
        lambda report: any(each["module_steps"] >= 3 and each["function_samples"] >= 80 for each in report["ranks"])
    )
    (rank,) = report["ranks"]
    generator = next(each for each in rank["modules"] if each["type"] == "Generator")
    assert generator["backward_s"] >= 0.06
    assert generator["share"] == pytest.approx(0.6, abs=0.1)
    assert (rank["functions"][0]["name"], "penalty" in [each["name"] for each in rank["functions"]]) == ("log", False)

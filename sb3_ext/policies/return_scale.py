"""The return scale of ``auto_scale``: the two numbers that turn a network's outputs into the environment's units."""

import torch as th

from sb3_ext.policies.cpu_statistics import CpuStatistics

# A categorical head's support. Other heads have no upper limit, but their targets are clipped at the lower one.
V_MIN = -10.0
V_MAX = 10.0
# The values that a network must represent fill three quarters of the support. The rest is a margin.
HALF_RANGE = 7.5


class ReturnScale(CpuStatistics):
    """A value in the environment's units is ``centre + unit * output``.

    The centre is 0 and the unit 1 until a reward other than 0 has been seen.
    """

    numbers: th.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("numbers", th.tensor([0.0, 1.0], dtype=th.float64))

    def centre_and_unit(self) -> list[float]:
        """Return the two numbers in use."""
        return self.array("numbers").tolist()

    def use(self, centre: float, unit: float) -> None:
        """Replace the two numbers, which changes the meaning of every output."""
        self.array("numbers")[:] = (centre, unit)

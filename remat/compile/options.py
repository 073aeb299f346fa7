"""The user's choices for a compile."""

from dataclasses import dataclass, field, replace

from remat._torch import dynamo
from remat.compile.target import ATEN, Executable, Target
from remat.cost import scratch
from remat.cost.timings import Timings
from remat.device.model import absent_gpu, model_of
from remat.passes.offload import OffloadConfig


@dataclass(frozen=True)
class Options:
    """The compiler that the user chose, and what they allow the planner."""

    compiler: str
    slicing: bool = False
    measure_costs: bool = False
    offload: OffloadConfig = field(default_factory=OffloadConfig)
    builds: bool = True  # if not, Inductor only audits each plan, and ATen runs it

    def target(self) -> Target:
        """Returns the compiler, set up with these options. Only this loads Inductor."""
        target = ATEN
        if self.compiler == "inductor":
            from remat.compile.inductor.target import INDUCTOR, WITHOUT_KERNELS

            target = INDUCTOR if self.builds else WITHOUT_KERNELS
        costs = Timings(dynamo.cache_folder()) if self.measure_costs else target.info.costs
        info = replace(target.info, slicing=self.slicing, costs=costs, offload=self.offload)
        return target._replace(info=info)


@dataclass(frozen=True)
class Simulating(Options):
    """The same choices for a step that will not run. Each plan's simulation is taken as its audit."""

    device_is_absent: bool = False
    is_hasty: bool = False

    def target(self) -> Target:
        real, models = super().target(), absent_gpu if self.device_is_absent else model_of
        info = replace(real.info, scratch=scratch.rough_bytes, audit_loop=None, model_of=models)
        return Target(
            replace(info, is_hasty=self.is_hasty),
            real.front_end,
            lambda plan, *_: Executable(plan.solution.usage, None),
            is_exact=True,
        )

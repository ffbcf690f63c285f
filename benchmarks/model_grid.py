"""The works of models.py for loads of 0.5 to 20 s and calls of 5 to 500 ms, on a simulated clock.

The ledger is the real one. The GPUs, the agents and BOTH PEERS ARE SIMULATED: no Ray runs here. "sorted" is the
schedule that models.py writes for Ray, which knows all times. "unsorted" is Ray's pool for each model where those fit,
and else Ray Serve's multiplexing. Each figure is a mean over seeds of the time over the lower bound.
"""

from statistics import mean

from model_works import WORKS, grid, lower_bound, sorted_peer, unsorted_peer
from simulation import time_for

from gpulease._model.request import ModelKind

SYSTEMS = {
    "gpulease": time_for,
    "gpulease-functions": lambda calls: time_for(calls, ModelKind.FUNCTION),
    "simulated-sorted": sorted_peer,
    "simulated-unsorted": unsorted_peer,
}


def model_grid(system):
    return {
        f"Simulated, {work}, {times}: times the lower bound": mean(
            SYSTEMS[system](calls) / lower_bound(calls) for calls in draws
        )
        for work in WORKS
        for times, draws in grid(work)
    }

"""A host of an SSHCluster, without a cluster around it."""

import asyncio
from types import SimpleNamespace

import pytest
from distributed import Security, Status

from gpulease._dask.deploy.ssh.host import HostPlan, SSHHost
from gpulease._model.settings import load_settings


@pytest.mark.parametrize("turns", range(6))
def test_a_host_that_is_being_tried_closes_at_any_turn_of_the_loop(turns):
    broker = SimpleNamespace(endings=SimpleNamespace(longest_grace=float), has_worker=lambda _: False)
    tried = []
    plan = HostPlan(broker, load_settings(), Security(), {"caller": {}}, "/no/such", "", None, False, tried.append)

    async def close_soon():
        host = SSHHost("tls://127.0.0.1:1", "localhost", plan)
        await host.start()
        for _ in range(turns):
            await asyncio.sleep(0)
        closing = asyncio.create_task(host.close())
        while not (closing.done() or tried):
            await asyncio.sleep(0.01)
        return host.status

    assert asyncio.run(close_soon()) == Status.closed
    assert not tried  # It would have been tried again for ever.

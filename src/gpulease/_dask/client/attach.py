"""`attach`: leases on a Dask cluster that something else started."""

import uuid
import warnings
from collections.abc import Sequence
from typing import Any

import cloudpickle
from distributed import Client

from gpulease._dask.agent.agent import AttachOptions, process_identity
from gpulease._dask.broker.broker import Broker
from gpulease._dask.client import bootstrap
from gpulease._dask.private.client import patch_and_serve_files
from gpulease._host.devices.discovery import check_pool_options
from gpulease._model.errors import GPULeaseError, GPULeaseWarning
from gpulease._model.messages import PLUGIN_NAME
from gpulease._model.settings import load_settings

# So that it can run, and say so, where gpulease is not installed.
cloudpickle.register_pickle_by_value(bootstrap)


def attach(
    client: Client,
    gpus: int | None = None,
    devices: Sequence[int | str] | None = None,
    simulate: int | str | None = None,
) -> Any:
    """Give leases on this client's cluster, for its present and future workers. Twice is harmless.

    `gpus`, `devices` and `simulate` choose each worker's GPUs, as in `LocalCluster`. Workers on one host
    that see the same GPUs share them. With an asynchronous client, await it.
    """
    check_pool_options(gpus, devices, simulate)
    pool = {"gpus": gpus, "devices": devices, "simulate": simulate, "simulated_pool": uuid.uuid4().hex}
    options = AttachOptions(load_settings(), pool, process_identity())

    def warn(remarks: list[str]) -> None:
        for remark in remarks:
            warnings.warn(remark, GPULeaseWarning, stacklevel=3)

    async def attach_and_warn() -> None:
        warn(await _attach(client, options))

    return attach_and_warn() if client.asynchronous else warn(client.sync(_attach, client, options))


async def _attach(client: Client, options: AttachOptions) -> list[str]:
    """Add the broker and the agents, and return what the user should know."""
    has_broker, missing = await client.run_on_scheduler(bootstrap.check_scheduler, PLUGIN_NAME)
    if missing:
        raise GPULeaseError(missing)
    if has_broker:
        await patch_and_serve_files(client)
        return []
    plugin = bootstrap.Bootstrap(cloudpickle.dumps(options), present=set(await client.nthreads()))
    # Every worker looks for its GPUs first, so that a refusal leaves the cluster as it was.
    problems = await client.run(plugin.check_gpus)
    if any(problems.values()):
        raise GPULeaseError("\n".join(filter(None, problems.values())))
    await client.register_plugin(Broker(options.settings, workers_may_join=True))
    await client.register_plugin(plugin)
    await patch_and_serve_files(client)
    remarks = await client.run(bootstrap.remarks_of, workers=list(plugin.present), on_error="ignore")
    return [remark for each in remarks.values() for remark in each]

"""The launcher's options. Hydra runs a plugin's other modules again at each scan, and warns of a second `store`."""

from hydra.core.config_store import ConfigStore

from gpulease._model.options import OPTIONS

_UNSET = ("simulate", "devices", "cluster_file", "gpus_per_task", "retries", "priority", *OPTIONS)
_DEFAULTS = {"_target_": f"{__package__}.GPULeaseLauncher", "_convert_": "all", "fresh": True, "env": {}}

ConfigStore.instance().store(
    group="hydra/launcher", name="gpulease", node=dict.fromkeys(_UNSET) | _DEFAULTS, provider="gpulease"
)

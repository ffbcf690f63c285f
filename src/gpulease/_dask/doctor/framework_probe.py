"""A program that takes a framework's name, and prints as JSON whether that framework can use a GPU."""

import importlib
import importlib.util
import json
import pkgutil
import sys
from typing import Any


def _probe(name: str, module: Any) -> tuple[bool, int]:
    """Return whether it was built for GPUs, and how many it can compute on."""
    if name == "torch":
        is_gpu_build = bool(module.version.cuda or module.version.hip)
        if is_gpu_build:
            module.ones(1, device="cuda").sum().item()
        return is_gpu_build, module.cuda.device_count()
    if name == "tensorflow":
        return module.test.is_built_with_gpu_support(), len(module.config.list_physical_devices("GPU"))
    if name == "jax":
        plugins = [each.name for each in pkgutil.iter_modules() if each.name.startswith(("jax_cuda", "jax_rocm"))]
        return bool(plugins), sum(device.platform == "gpu" for device in module.devices())
    module.ones(1).sum().item()
    return True, module.cuda.runtime.getDeviceCount()


def _main(name: str) -> dict[str, Any]:
    if importlib.util.find_spec(name) is None:
        return {"installed": False}
    report: dict[str, Any] = {"installed": True, "gpu_build": True, "gpus": 0, "version": "", "error": ""}
    try:
        module = importlib.import_module(name)
        report["version"] = module.__version__
        report["gpu_build"], report["gpus"] = _probe(name, module)
    except Exception as error:
        report["error"] = f"{type(error).__name__}: {error}"
    return report


if __name__ == "__main__":
    print("\n" + json.dumps(_main(sys.argv[1])))

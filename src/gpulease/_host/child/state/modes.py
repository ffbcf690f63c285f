"""The global modes of frameworks, such as PyTorch's default dtype. Their values are plain, so they import nothing.

Whatever else the caller sets inside an installed package does not reach its tasks.
"""

import operator
import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle


class Mode(NamedTuple):
    """The getter and the setter of a mode. Both take the framework's module."""

    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]


def _attribute(path: str) -> Mode:
    owner, _, name = path.rpartition(".")
    get_owner = operator.attrgetter(owner)
    return Mode(operator.attrgetter(path), lambda module, value: setattr(get_owner(module), name, value))


def _functions(getter: str, setter: str) -> Mode:
    get = operator.attrgetter(getter)
    set = operator.attrgetter(setter)
    return Mode(lambda module: get(module)(), lambda module, value: set(module)(value))


def _jax(name: str) -> Mode:
    def get(jax: Any) -> Any:
        value = getattr(jax.config, name)
        return getattr(value, "value", value)  # That of an enum

    return Mode(get, lambda jax, value: jax.config.update(name, value))


def _decimal(name: str) -> Mode:
    return Mode(
        lambda decimal: getattr(decimal.getcontext(), name),
        lambda decimal, value: setattr(decimal.getcontext(), name, value),
    )


def _dtype(torch: Any, name: str) -> Any:
    return getattr(torch, name.removeprefix("torch."))


def _autocast(device: str) -> Mode:
    def get(torch: Any) -> str:
        return str(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else ""

    def set(torch: Any, dtype: str) -> None:
        torch.set_autocast_enabled(device, bool(dtype))
        torch.set_autocast_cache_enabled(not dtype)  # Only the end of a `with` would empty it.
        if dtype:
            torch.set_autocast_dtype(device, _dtype(torch, dtype))

    return Mode(get, set)


class _Pickled:
    """A mode whose value is a list of objects. It is pickled again only when one of them is replaced."""

    def __init__(self, get: Callable[[Any], list[Any]], set: Callable[[Any, list[Any]], object]) -> None:
        self._get = get
        self._set = set
        self._objects: list[Any] = []
        self._packed = pickle.dumps([])

    def get(self, module: Any) -> bytes:
        objects = self._get(module)
        if len(objects) != len(self._objects) or not all(map(operator.is_, objects, self._objects)):
            self._packed = cloudpickle.dumps(objects)
            self._objects = objects
        return self._packed

    def set(self, module: Any, packed: bytes) -> None:
        self._set(module, pickle.loads(packed))
        self._objects = self._get(module)
        self._packed = packed


def _resolvers(omegaconf: Any) -> list[Any]:
    return [each for pair in omegaconf.basecontainer.BaseContainer._resolvers.items() for each in pair]


def _set_resolvers(omegaconf: Any, flat: list[Any]) -> None:
    omegaconf.basecontainer.BaseContainer._resolvers.update(zip(flat[::2], flat[1::2], strict=True))


MODES: dict[str, dict[str, Mode | _Pickled]] = {
    "torch": {
        "dtype": Mode(
            lambda torch: str(torch.get_default_dtype()),
            lambda torch, name: torch.set_default_dtype(_dtype(torch, name)),
        ),
        "device": Mode(
            lambda torch: str(getattr(getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None), "device", "")),
            lambda torch, name: torch.set_default_device(name or None),
        ),
        "deterministic": Mode(
            lambda torch: (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            lambda torch, value: torch.use_deterministic_algorithms(value[0], warn_only=value[1]),
        ),
        "grad": _functions("is_grad_enabled", "set_grad_enabled"),
        "autocast on cpu": _autocast("cpu"),
        "autocast on cuda": _autocast("cuda"),
        "anomaly": _functions("is_anomaly_enabled", "set_anomaly_enabled"),
        "matmul": _functions("get_float32_matmul_precision", "set_float32_matmul_precision"),
        "matmul on cuda": _attribute("backends.cuda.matmul.fp32_precision"),
        **{name: _attribute(f"backends.cudnn.{name}") for name in ("enabled", "benchmark", "allow_tf32")},
        **{
            name: _functions(f"backends.cuda.{name}_enabled", f"backends.cuda.enable_{name}")
            for name in ("flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp")
        },
        "deterministic cudnn": _attribute("backends.cudnn.deterministic"),
    },
    "numpy": {"errors": Mode(lambda numpy: numpy.geterr(), lambda numpy, value: numpy.seterr(**value))},
    "decimal": {name: _decimal(name) for name in ("prec", "rounding")},
    "sklearn": {"config": Mode(lambda sklearn: sklearn.get_config(), lambda sklearn, each: sklearn.set_config(**each))},
    "jax": {
        name: _jax(f"jax_{name}")
        for name in ("enable_x64", "default_matmul_precision", "default_prng_impl", "debug_nans")
    },
    "keras": {
        "floatx": _functions("config.floatx", "config.set_floatx"),
        "policy": Mode(lambda keras: keras.config.dtype_policy().name, lambda k, name: k.config.set_dtype_policy(name)),
    },
    "omegaconf": {"resolvers": _Pickled(_resolvers, _set_resolvers)},
    "hydra.core.hydra_config": {
        "config": _Pickled(
            lambda module: [module.HydraConfig.instance().cfg],
            lambda module, values: setattr(module.HydraConfig.instance(), "cfg", values[0]),
        )
    },
}
IRRELEVANT_TO_LOADS = ("grad", "autocast on cpu", "autocast on cuda", "anomaly", "errors", "debug_nans")


def modes_of(framework: str) -> dict[tuple[str, str], object]:
    """Return the present modes of a framework that is imported, but for those that its version lacks."""
    values = {}
    for name, mode in MODES[framework].items():
        try:
            values[framework, name] = mode.get(sys.modules[framework])
        except Exception:
            continue
    return values

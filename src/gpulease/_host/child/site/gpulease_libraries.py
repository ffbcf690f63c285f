"""What a job's Python does to libraries as it imports them. This runs in any Python from 3.8 on.

Some open files and ports from native code, where no audit event sees them. Launchers have one default port for all.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_DEFAULT_PORT = 29500
_CAN_BE_DERIVED_FROM = 1 << 10  # Py_TPFLAGS_BASETYPE
_FIRST = (0, "source", "path", "filename", "name")
_SECOND = (1, "where", "dest", "f", "filename", "output_file", "base_dir")
_SINK = (0, "sink", "where", "filename")
_BY_MODE = "by mode"
_TABLES = ("parquet", "csv", "ipc", "ndjson", "json")
# By module: the function, what it does, and the place and possible names of its argument
_NATIVE: dict[str, list[tuple[str, str, tuple[Any, ...]]]] = {
    "torch.serialization": [("save", "overwrite", _SECOND)],
    "torch.jit._serialization": [("save", "overwrite", _SECOND), ("load", "read", (0, "f"))],
    "torch.jit._script": [("RecursiveScriptModule.save", "overwrite", _SECOND)],
    "torch.distributed.rendezvous": [("_create_c10d_store", "bind", (1, "port"))],
    "safetensors": [("serialize_file", "write", _SECOND), ("safe_open", "read", _FIRST)],
    "h5py": [("File.__init__", _BY_MODE, (1, "name"))],
    "pyarrow": [
        ("OSFile", _BY_MODE, _FIRST),
        ("memory_map", _BY_MODE, _FIRST),
        ("input_stream", "read", _FIRST),
        ("output_stream", "write", _FIRST),
    ],
    "pyarrow.ipc": [
        ("RecordBatchFileWriter.__init__", "write", (1, "sink")),
        ("RecordBatchStreamWriter.__init__", "write", (1, "sink")),
        ("RecordBatchFileReader.__init__", "read", (1, "source")),
        ("RecordBatchStreamReader.__init__", "read", (1, "source")),
    ],
    "pyarrow.parquet": [
        ("ParquetWriter.__init__", "write", _SECOND),
        ("ParquetFile.__init__", "read", (1, "source")),
        ("ParquetDataset.__init__", "read_all", (1, "path_or_paths")),
    ],
    "pyarrow.feather": [("write_feather", "write", _SECOND), ("read_table", "read", _FIRST)],
    "pyarrow.csv": [("write_csv", "write", _SECOND), ("read_csv", "read", (0, "input_file"))],
    "pyarrow.json": [("read_json", "read", (0, "input_file"))],
    "pyarrow.dataset": [("write_dataset", "put", _SECOND), ("dataset", "read_all", _FIRST)],
    "cv2": [("imwrite", "write", _SINK), ("imread", "read", _FIRST), ("VideoCapture", "read", _FIRST)],
    "soundfile": [("SoundFile.__init__", _BY_MODE, (1, "file"))],
    "av": [("open", _BY_MODE, (0, "file"))],
    "torchvision.io.image": [("read_file", "read", _FIRST)],
    "tensorflow.python.lib.io.file_io": [("FileIO.__init__", _BY_MODE, (1, "name"))],
    "tensorflow.python.lib.io._pywrap_file_io": [
        *((name, "test", _FIRST) for name in ("FileExists", "IsDirectory", "Stat")),
        *((name, "make_folder", _FIRST) for name in ("CreateDir", "RecursivelyCreateDir")),
        *((name, "remove", _FIRST) for name in ("DeleteFile", "DeleteRecursively", "RenameFile")),
        ("RenameFile", "replace", _SECOND),
        ("CopyFile", "read", _FIRST),
        ("CopyFile", "write", _SECOND),
        ("GetChildren", "list_folder", _FIRST),
        ("GetMatchingFiles", "glob", _FIRST),
    ],
    "tensorflow.python.checkpoint.checkpoint": [("TrackableSaver.save", "replace", (1, "file_prefix"))],
    "tensorflow.python.training.py_checkpoint_reader": [("NewCheckpointReader", "read", (0, "filepattern"))],
    "tensorflow.python.lib.io.tf_record": [("TFRecordWriter.__init__", "write", (1, "path"))],
    "tensorflow.python.data.ops.readers": [
        (f"{name}DatasetV2.__init__", "read", (1, "filenames")) for name in ("TFRecord", "TextLine")
    ],
    "xgboost.core": [("Booster.save_model", "write", (1, "fname")), ("Booster.load_model", "read", (1, "fname"))],
    "lightgbm.basic": [("Booster.save_model", "write", _SECOND), ("Booster.__init__", "read", (3, "model_file"))],
    "polars": [
        *((f"DataFrame.write_{each}", "write", (1, "file")) for each in _TABLES),
        *((f"LazyFrame.sink_{each}", "write", (1, "path")) for each in _TABLES),
        *((f"{verb}_{each}", "read_all", _FIRST) for verb in ("read", "scan") for each in _TABLES),
    ],
}
# By function, if its argument is only how the names of its files start
_ENDINGS = dict.fromkeys(("TrackableSaver.save", "NewCheckpointReader"), (".index", ".data-00000-of-00001"))


def actions(watcher: Any) -> dict[str, Any]:
    """Return what to do with each module once it is imported. `watcher` is None if the job is not watched."""

    def hear(use: str, name: Any) -> None:
        watcher.report(getattr(watcher, use), name)

    found: dict[str, Any] = {name: lambda module: _watch(module, hear) for name in _NATIVE if watcher}
    found["deepspeed.constants"] = _move_deepspeed
    found["accelerate.utils.launch"] = _move_accelerate
    found["torch.distributed.launcher.api"] = _move_torchrun
    return found


def actions_for_files(hear: Any) -> dict[str, Any]:
    """Return what makes each module call `hear` with the use and the name of its files.

    PyTorch is left out. A runner may have it imported already, with its functions under other names too.
    """
    return {name: lambda module: _watch(module, hear) for name in _NATIVE if not name.startswith("torch.")}


def _before(owner: Any, name: str, action: Any) -> None:
    """Have `action` called with the arguments of a function or class, if this version of its library has it."""
    import functools

    original: Any = getattr(owner, name, None)
    if original is None:
        return

    def call(*arguments: Any, **options: Any) -> Any:
        action(arguments, options)
        return original(*arguments, **options)

    stand_in = _class_for(original, call, action) if isinstance(original, type) else functools.wraps(original)(call)
    if not isinstance(owner, type):  # So that it is pickled by the name under which it is found
        stand_in.__module__ = owner.__name__
    setattr(owner, name, stand_in)


def _class_for(original: Any, call: Any, action: Any) -> Any:
    """Return a stand-in for a native class, which cannot be changed. It makes instances of the original."""

    class StandIn(type(original)):  # type: ignore[misc]  # It may be a stand-in itself.
        def __call__(cls, *arguments: Any, **options: Any) -> Any:
            if cls is made:
                return call(*arguments, **options)
            action(arguments, options)
            return super().__call__(*arguments, **options)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original) if cls is made else super().__instancecheck__(instance)

        def __getattr__(cls, attribute: str) -> Any:
            return getattr(original, attribute)

    bases = (original,) if original.__flags__ & _CAN_BE_DERIVED_FROM else ()
    made = StandIn(original.__name__, bases, {"__doc__": original.__doc__})
    return made


def _watch(module: Any, hear: Any) -> None:
    for path, use, argument in _NATIVE[module.__name__]:
        owner, _, name = path.rpartition(".")
        _before(getattr(module, owner, None) if owner else module, name, _reporter(hear, use, path, *argument))


def _reporter(hear: Any, use: str, function: str, place: int, *names: str) -> Any:
    def report(arguments: Any, options: Any) -> None:
        value = arguments[place] if len(arguments) > place else next((options[n] for n in names if n in options), None)
        mode = arguments[place + 1] if len(arguments) > place + 1 else options.get("mode")
        method = use if use != _BY_MODE else "read" if mode in (None, "r", "rb") else "write"
        if function in _ENDINGS and isinstance(value, (str, os.PathLike)):
            value = [f"{value}{ending}" for ending in _ENDINGS[function]]
        for each in value if isinstance(value, list) else [value]:
            hear(method, each)

    return report


def _free_port() -> int:
    import socket

    with socket.socket() as trial:
        trial.bind(("", 0))
        return int(trial.getsockname()[1])


def _move_deepspeed(constants: Any) -> None:
    """Change the default in the launcher alone, which tells its ranks. Ranks that MPI starts must agree on theirs."""
    if sys.argv[0].rpartition("/")[2] in ("deepspeed", "ds") and not any("no_ssh" in word for word in sys.argv):
        constants.TORCH_DISTRIBUTED_DEFAULT_PORT = _free_port()


def _move_accelerate(launch: Any) -> None:
    def choose(arguments: Any, _: Any) -> None:
        given = arguments[0]
        if given.main_process_port in (None, _DEFAULT_PORT) and int(given.num_machines or 1) == 1 and not _names_port():
            given.main_process_port = _free_port()

    for name in ("prepare_simple_launcher_cmd_env", "prepare_multi_gpu_env", "prepare_deepspeed_cmd_env"):
        _before(launch, name, choose)


def _move_torchrun(api: Any) -> None:
    """Move the default of older versions. Newer ones find a free port themselves."""

    def choose(arguments: Any, _: Any) -> None:
        config = arguments[0]
        if config.max_nodes == 1 and config.rdzv_endpoint == f"127.0.0.1:{_DEFAULT_PORT}" and not _names_port():
            config.rdzv_endpoint = f"127.0.0.1:{_free_port()}"

    _before(api, "launch_agent", choose)


def _names_port() -> bool:
    return any(word.endswith(str(_DEFAULT_PORT)) for word in sys.argv)

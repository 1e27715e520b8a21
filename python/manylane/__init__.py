"""SQL on files and dataframes, in fused kernels on the CPU or a GPU.

>>> import manylane
>>> con = manylane.connect()
>>> con.sql("SELECT sum(value * $1) AS total FROM range(4)", [0.5]).to_arrow().to_pylist()
[{'total': 3.0}]
"""

from . import _process, cluster
from ._connection import Connection, connect
from ._loader import Loader, LoaderStats
from ._native import VERSION, Tensor
from ._result import Result
from .errors import (
    ClusterError,
    DataError,
    DeviceError,
    EngineWarning,
    Error,
    FileError,
    FunctionError,
    OutOfMemoryError,
    SQLError,
    UsageError,
)

__version__: str = VERSION

__all__ = [
    "ClusterError",
    "Connection",
    "DataError",
    "DeviceError",
    "EngineWarning",
    "Error",
    "FileError",
    "FunctionError",
    "Loader",
    "LoaderStats",
    "OutOfMemoryError",
    "Result",
    "SQLError",
    "Tensor",
    "UsageError",
    "cluster",
    "connect",
]

_process.prepare()

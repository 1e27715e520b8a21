"""What manylane raises, by kind."""


class Error(Exception):
    """The base of all of manylane's exceptions."""


class SQLError(Error):
    """A statement has wrong syntax, names, types or parameters."""


class DataError(Error):
    """A query met a value that it cannot take, as in a division by zero or a NULL in a tensor."""


class FileError(Error, OSError):
    """A file cannot be found, read or written, or its contents are bad."""


class DeviceError(Error):
    """A GPU is absent or has failed."""


class ClusterError(Error, ConnectionError):
    """A cluster cannot be reached, has no executors, or has lost its scheduler."""


class OutOfMemoryError(Error, MemoryError):
    """The connection's limit on memory has been reached."""


class FunctionError(Error):
    """A registered Python function has failed. `__cause__` is what it raised."""


class UsageError(Error, ValueError):
    """An option has a wrong value, or a connection is used after it was closed or forked."""


class EngineWarning(UserWarning):
    """Rows of a file were left out, a GPU's work moved to the CPU, or the like."""

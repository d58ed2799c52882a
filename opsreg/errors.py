"""The errors that opsreg raises. Each says what came, what is needed and what to do."""


class OpsregError(Exception):
    """The base of them all."""


class ArgumentError(OpsregError, ValueError):
    """An argument has the wrong type, shape, dtype, device or value."""


class DeclarationError(OpsregError, TypeError):
    """An op or a kernel is declared wrongly, or breaks its declaration."""


class RouteError(OpsregError, RuntimeError):
    """A route cannot do what is asked of it."""


class PackageError(OpsregError, RuntimeError):
    """A model cannot be exported or packaged, or a package cannot be loaded."""


class DeltaError(PackageError):
    """A delta cannot be written, or does not follow from what a package holds."""


class LogError(OpsregError, ValueError):
    """A log of events cannot be read without guessing."""


class TuningError(OpsregError, RuntimeError):
    """A tuning table cannot be read or written, or a search cannot be made."""

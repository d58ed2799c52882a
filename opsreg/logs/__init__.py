"""From a file of events to a trained recommender."""

from opsreg.errors import OpsregError

try:
    from opsreg.logs.cells import id_of
    from opsreg.logs.columns import Columns
    from opsreg.logs.reading import Log, read_log
    from opsreg.logs.training import Recipe, Trained, train_ranker, train_retriever
except ModuleNotFoundError as error:
    raise OpsregError(f"reading logs needs {error.name}; pip install 'opsreg[logs]'") from error

__all__ = [
    "Columns",
    "Log",
    "Recipe",
    "Trained",
    "id_of",
    "read_log",
    "train_ranker",
    "train_retriever",
]

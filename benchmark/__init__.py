"""clbench: benchmarks for continual learning with pre-trained vision models.

The names below are the public interface. They load on first use, so that `clbench --help` needs no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from clbench.api.analyze import Analysis, analyze
    from clbench.api.check import check
    from clbench.api.compare import RunComparison, compare
    from clbench.api.data import check_data, fetch_data
    from clbench.api.leaderboard import build_leaderboard, export_table, leaderboard_frame
    from clbench.api.listing import list_add_ons, list_backbones, list_benchmarks, list_methods, list_suites
    from clbench.api.new_method import new_method
    from clbench.api.paper import figure, table
    from clbench.api.predict import Prediction, Predictions, load, predict
    from clbench.api.run import Report, run
    from clbench.api.status import status
    from clbench.api.submit import submit
    from clbench.api.tune import Tuning, tune
    from clbench.api.verify import verify
    from clbench.backbones.model import Backbone
    from clbench.entries.verify import Verification
    from clbench.errors import InputError, RunError
    from clbench.learning.batch import Batch
    from clbench.learning.embedded import EmbeddedTask, FeatureBatch
    from clbench.learning.fit import fit
    from clbench.learning.frozen import Frozen
    from clbench.learning.head import LinearHead
    from clbench.learning.memory import Memory
    from clbench.learning.method import Method, Need
    from clbench.learning.rate_sweep import RateSweep
    from clbench.learning.task import Task
    from clbench.learning.views import View
    from clbench.models.model import Model
    from clbench.protocol.access import Sees, StartsFrom
    from clbench.protocol.benchmark import Benchmark
    from clbench.protocol.settings import Recipe, Schedule, ScratchRecipe, Settings, Training, from_recipe
    from clbench.results.schema import Result
    from clbench.results.status import Cell, RunStatus
    from clbench.results.store import read_predictions, read_result

_MODULES = {
    "api.analyze": ["Analysis", "analyze"],
    "api.check": ["check"],
    "api.compare": ["RunComparison", "compare"],
    "api.data": ["check_data", "fetch_data"],
    "api.leaderboard": ["build_leaderboard", "export_table", "leaderboard_frame"],
    "api.listing": ["list_add_ons", "list_backbones", "list_benchmarks", "list_methods", "list_suites"],
    "api.new_method": ["new_method"],
    "api.paper": ["figure", "table"],
    "api.predict": ["Prediction", "Predictions", "load", "predict"],
    "api.run": ["Report", "run"],
    "api.status": ["status"],
    "api.submit": ["submit"],
    "api.tune": ["Tuning", "tune"],
    "api.verify": ["verify"],
    "backbones.model": ["Backbone"],
    "entries.verify": ["Verification"],
    "errors": ["InputError", "RunError"],
    "learning.batch": ["Batch"],
    "learning.embedded": ["EmbeddedTask", "FeatureBatch"],
    "learning.fit": ["fit"],
    "learning.frozen": ["Frozen"],
    "learning.head": ["LinearHead"],
    "learning.memory": ["Memory"],
    "learning.method": ["Method", "Need"],
    "learning.rate_sweep": ["RateSweep"],
    "learning.task": ["Task"],
    "learning.views": ["View"],
    "models.model": ["Model"],
    "protocol.access": ["Sees", "StartsFrom"],
    "protocol.benchmark": ["Benchmark"],
    "protocol.settings": ["Recipe", "Schedule", "ScratchRecipe", "Settings", "Training", "from_recipe"],
    "results.status": ["Cell", "RunStatus"],
    "results.schema": ["Result"],
    "results.store": ["read_predictions", "read_result"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}

if not TYPE_CHECKING:
    # Hidden from type checkers, which would otherwise accept any misspelt name.
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'clbench' has no attribute {name!r}")
        return getattr(import_module(f"clbench.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *_HOMES]

"""Error messages for features whose optional dependencies are not installed."""

import sys
from importlib.util import find_spec

from ..core.errors import UserError

PLUGIN_EXTRAS = {
    "hydra/launcher/joblib": "launchers",
    "hydra/launcher/submitit_local": "launchers",
    "hydra/launcher/submitit_slurm": "launchers",
    "hydra/launcher/ray": "ray",
    "hydra/launcher/ray_aws": "ray",
    "hydra/sweeper/optuna": "optuna",
}
LAST_PYTHON_WITH_RAY = 3, 14


def describe_missing_extra(setting: str, extra: str) -> str:
    if extra == "ray" and sys.version_info[:2] > LAST_PYTHON_WITH_RAY:
        return (
            f"{setting} needs Ray, which has no build for Python {'.'.join(map(str, sys.version_info[:2]))}: "
            f"install specpipe with its extra [ray] on Python {'.'.join(map(str, LAST_PYTHON_WITH_RAY))}"
        )
    return f"{setting} needs a package that is not installed: install specpipe with its extra [{extra}]"


def require_ray(setting: str) -> None:
    if not find_spec("ray"):
        raise UserError(describe_missing_extra(setting, "ray"))

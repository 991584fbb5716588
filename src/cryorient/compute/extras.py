"""Say what to install when an optional dependency is missing."""

from importlib.util import find_spec

from cryorient.errors import InputError


class MissingExtraError(InputError, ImportError):
    """A job needs a package that is not installed."""


def require_extra(extra: str, *modules: str) -> None:
    """Check for these modules of an extra, without importing them."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise MissingExtraError(
            f"this needs {', '.join(missing)}: in cryorient's folder, run pip install '.[{extra}]'"
        )

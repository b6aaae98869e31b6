"""Stores `hydra.job.env_set` in a job's record, and resolves it again on resume."""

from collections.abc import Mapping

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from adaptnet.errors import UserError
from adaptnet.hydra_app.error_messages import format_hydra_error

_ENV_INTERPOLATION_PREFIX = "${oc.env:"


def get_stored_variables(
    unresolved: Mapping[str, str], resolved: Mapping[str, str]
) -> dict[str, str]:
    """Return the values to store. `${oc.env:...}` stays unresolved, since it may be a secret."""
    return {
        name: unresolved[name] if _ENV_INTERPOLATION_PREFIX in str(unresolved[name]) else value
        for name, value in resolved.items()
    }


def resolve_stored_variables(stored: Mapping[str, str]) -> dict[str, str]:
    try:
        return {
            name: OmegaConf.create([value])[0] if _ENV_INTERPOLATION_PREFIX in value else value
            for name, value in stored.items()
        }
    except OmegaConfBaseException as error:
        raise UserError(f"hydra.job.env_set: {format_hydra_error(error)}") from None

"""Fetches a file from the Hugging Face hub or its local cache, and tells an absent file from a failed request."""

from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import disable_progress_bars

from ...core.errors import UserError

LOGIN_HINT = "run `hf auth login` or set HF_TOKEN"


def fetch_hub_file(repository: str, name: str, revision: str | None) -> Path | None:
    """Return None if the repository has no such file. A cached file, or a cached absence, needs no request."""
    try:
        cached_path = hub.try_to_load_from_cache(repository, name, revision=revision)
        if cached_path is not None:
            return Path(cached_path) if isinstance(cached_path, str) else None
        if (listed_names := _read_cached_listing(repository, revision)) is not None and name not in listed_names:
            return None
        if not hub.is_offline_mode():
            return Path(hub.hf_hub_download(repository, name, revision=revision))
    except hub_errors.GatedRepoError:
        raise UserError(f"the repository is gated; accept its terms on the hub, and {LOGIN_HINT}") from None
    except hub_errors.RevisionNotFoundError:
        raise UserError(f"the hub has no revision {revision} of this model") from None
    except hub_errors.HFValidationError:
        raise UserError("no such directory, and no such model on the hub") from None
    except hub_errors.RepositoryNotFoundError:
        raise UserError(f"no such directory, and no such model on the hub; if it is private, {LOGIN_HINT}") from None
    except Exception as error:  # the HTTP client, the Xet client and the file system share no exception type
        _validate_absence(name, error)
        # The hub's client records an absence only with the hub's own headers. This caches the list of files instead.
        with suppress(Exception), disable_progress_bars():
            hub.snapshot_download(repository, revision=revision, allow_patterns="config.json")
        return None
    if listed_names:  # otherwise an uncached file counts as absent offline, as in transformers
        raise UserError(f"{name} is not in the hub cache; unset HF_HUB_OFFLINE to download it")
    return None


def _validate_absence(name: str, error: Exception) -> None:
    """Raise a UserError unless the status is 404, which a mirror may send without the hub's error code."""
    cause = error if isinstance(error, hub_errors.HfHubHTTPError) else error.__cause__ or error
    response = cause.response if isinstance(cause, hub_errors.HfHubHTTPError) else None
    if response is not None and response.status_code == 404 and response.request.method == "HEAD":
        return
    advice = "run again to continue, or set HF_HUB_OFFLINE=1 to use only the cached files"
    if response is not None and response.status_code in (401, 403):
        advice = f"{LOGIN_HINT}, with a token that has access"
    reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
    raise UserError(f"no such directory, and downloading {name} failed ({reason}); {advice}") from None


def _read_cached_listing(repository: str, revision: str | None) -> set[str] | None:
    with suppress(hub_errors.CachedRepoTreeNotFoundError):
        return {entry.path for entry in hub.get_cached_repo_tree(repository, revision=revision)}
    return None

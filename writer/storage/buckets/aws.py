"""Finds S3's endpoint, region and credentials, with boto3 for what is kept in `~/.aws`."""

from __future__ import annotations

import os
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

from writer.extras import install_command

# obstore keeps an answer this long whatever its true expiry, so it must be well under the 10
# minutes before expiry at which botocore renews.
_ASK_AGAIN_AFTER = timedelta(minutes=1)
_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}


def has_boto3() -> bool:
    return find_spec("boto3") is not None


def store_settings() -> dict[str, Any]:
    """The arguments for obstore's S3 client, beyond what it reads from the environment itself."""
    settings: dict[str, Any] = {"endpoint": _endpoint()}
    if _uses_profile():
        from obstore.auth.boto3 import Boto3CredentialProvider

        session = _session()
        if session.get_credentials() is None:
            raise ValueError(f"the AWS profile {session.profile_name!r} has no credentials")
        settings["credential_provider"] = Boto3CredentialProvider(session, ttl=_ASK_AGAIN_AFTER)
        settings["region"] = session.region_name
        if not settings["endpoint"]:
            found = session.client("s3").meta.endpoint_url
            settings["endpoint"] = None if found.endswith(".amazonaws.com") else found
    return {name: value for name, value in settings.items() if value}


def boto3_client(timeout: float) -> Any:
    from botocore.config import Config

    config = Config(connect_timeout=timeout, read_timeout=timeout)
    return _session().client("s3", endpoint_url=_endpoint(), config=config)


def _session() -> Any:
    import boto3

    return boto3.Session(region_name=os.environ.get("AWS_REGION"))


def _endpoint() -> str | None:
    names = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    return next(filter(None, map(os.environ.get, names)), None)


def _uses_profile() -> bool:
    if os.environ.get("AWS_ACCESS_KEY_ID") or os.environ.get("AWS_SKIP_SIGNATURE"):
        return False
    if os.environ.get("AWS_PROFILE"):
        if not has_boto3():
            raise ValueError(
                f"AWS_PROFILE is set, and reading it needs boto3. Run: {install_command('cloud')}"
            )
        return True
    files = (os.path.expanduser(os.environ.get(name, usual)) for name, usual in _FILES.items())
    return any(map(os.path.exists, files)) and has_boto3()

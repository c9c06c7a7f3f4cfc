"""Credentials from the files of the AWS command line."""

import json
import sys
from datetime import datetime, timedelta, timezone

import pytest

from tests.support.processes import eventually
from writer import WriteError, Writer
from writer.storage.buckets import aws
from writer.storage.folder import Folder

pytestmark = pytest.mark.slow


@pytest.fixture
def profile(faulty, tmp_path, monkeypatch):
    """The profile gives the endpoint and the region too."""
    for name in faulty.environment:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config := tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    endpoint = faulty.environment["AWS_ENDPOINT_URL"]
    config.write_text(f"[profile lab]\nregion = eu-west-1\nendpoint_url = {endpoint}\n")
    find = aws.store_settings

    def settings():
        found = find()
        assert found["endpoint"] == endpoint  # before any request is sent
        return found

    monkeypatch.setattr(aws, "store_settings", settings)
    return config


def test_keys_are_read_again_once_they_are_refused(faulty, profile):
    for key in ("first", "second"):
        text = f"[lab]\naws_access_key_id = {key}\naws_secret_access_key = dummy\n"
        profile.with_name("credentials").write_text(text)
        faulty.fault = lambda *_, key=key: faulty.access_keys[-1] != key and (400, "ExpiredToken")
        Folder.at("s3://evals").create(key, b"data")
    assert set(faulty.objects) == {"first", "second"}


def test_credentials_are_renewed_before_they_expire(faulty, profile, tmp_path):
    answer = tmp_path / "answer.json"
    program = f"{sys.executable} -S -c \"print(open('{answer}').read())\""
    profile.write_text(f"{profile.read_text()}credential_process = {program}\n")
    for key, minutes in (("expiring", 9), ("renewed", 60)):
        expiry = (datetime.now(timezone.utc) + timedelta(minutes=minutes)).isoformat()
        keys = {"AccessKeyId": key, "SecretAccessKey": "dummy", "Expiration": expiry}
        answer.write_text(json.dumps({"Version": 1, **keys}))
        eventually(lambda key=key: Folder.at("s3://evals").list() and faulty.access_keys[-1] == key)
    assert faulty.access_keys[0] == "expiring"


def test_a_profile_that_cannot_be_used_is_named(profile, monkeypatch):
    with pytest.raises(WriteError, match="'lab' has no credentials"):
        Writer("s3://evals", size=1)
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(WriteError, match=r"\(absent\) could not be found"):
        Writer("s3://evals", size=1)
    monkeypatch.setattr(aws, "has_boto3", lambda: False)
    with pytest.raises(WriteError, match="needs boto3"):
        Writer("s3://evals", size=1)

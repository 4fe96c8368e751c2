"""botocore's own check of a call, and a client that can reach nothing but a mock."""

import base64
import functools
import os

import botocore.session
from botocore.config import Config
from botocore.validate import ParamValidator


def _session():
    """It reads no profile of the machine's, since one could name a program or a host that gives credentials."""
    unset = {"profile": None, "config_file": os.devnull, "credentials_file": os.devnull}
    return botocore.session.Session({name: (None, None, value, None) for name, value in unset.items()})


@functools.cache
def _converse():
    return _session().get_service_model("bedrock-runtime").operation_model("Converse").input_shape


def botocore_errors(request):
    return ParamValidator().validate({"modelId": "m", **request}, _converse()).generate_report()


def client_of(url):
    """With keys and an address given, and a fixed mode of defaults, botocore looks nothing up."""
    import boto3

    config = Config(retries={"total_max_attempts": 1}, defaults_mode="legacy", proxies={})
    session = boto3.Session("none", "none", region_name="us-east-1", botocore_session=_session())
    return session.client("bedrock-runtime", endpoint_url=url, config=config)


def decoded(value, key=""):
    """The wire's JSON as boto3 has it."""
    if isinstance(value, dict) and key not in ("input", "json"):
        return {name: decoded(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [decoded(item, key) for item in value]
    return base64.b64decode(value) if key in ("bytes", "redactedContent") and isinstance(value, str) else value

"""The switches that keep the agent frameworks from calling out. They must be set before any is imported."""

import os

SWITCHES = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "LANGSMITH_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TEST_TRACKING": "false",
    "HF_HUB_OFFLINE": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "OTEL_SDK_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "GOOGLE_GENAI_USE_ENTERPRISE": "false",
    "no_proxy": "127.0.0.1,localhost",
    "NO_PROXY": "127.0.0.1,localhost",
}


def go_offline() -> None:
    os.environ.update(SWITCHES)
    for name in ("LANGCHAIN_TRACING", "LANGCHAIN_HANDLER", "LANGSMITH_GATEWAY", "TRANSCRIPT_STORE_DB"):
        os.environ.pop(name, None)

"""Fetches a model's files from the Hugging Face Hub, for a name that is no local path."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from meshplan._errors import InvalidRequest
from meshplan._formats.files import StrPath

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)(?<!\.safetensors)")


def local_path(source: StrPath, patterns: Sequence[str]) -> Path:
    """The path itself, or for "owner/name" the folder in the Hub's cache with these of its files.

    A name whose owner is a local folder is a mistyped path, and is not sent anywhere.
    """
    if not (isinstance(source, str) and _NAME.fullmatch(source)):
        return Path(source)
    if os.path.exists(os.path.dirname(source)):
        return Path(source)
    try:
        import huggingface_hub

        return Path(huggingface_hub.snapshot_download(source, allow_patterns=list(patterns)))
    except (ImportError, OSError, ValueError) as error:
        problem = str(error).strip().partition("\n")[0]
        raise InvalidRequest(
            f"{source} is no local path, and could not be had from the Hub: {problem}"
        ) from None

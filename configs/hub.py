"""Names on the Hugging Face hub: `owner/model`, perhaps with `@revision`, and how their files are fetched."""

import re
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path

from .errors import UserError
from .fields import user_path

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+){0,2}", re.ASCII)
# The only names without an owner that the hub still knows and that we can use, as models or as tokenizers.
_OWNERLESS = re.compile(r"(distil)?gpt2(-medium|-large|-xl)?|((distil|al)?bert|(xlm-)?roberta|t5)-.+")
_OUR_FOLDERS = ("runs", "datasets")
_COMMIT = re.compile(r"@[0-9a-f]{40}$")


def is_name(model: str) -> bool:
    """What lies here, or would lie in a folder here, is a path: a mistyped `x` or `runs/x` is not sent to the hub."""
    if not _NAME.fullmatch(model) or (path := user_path(model)).exists():
        return False
    in_local_folder = path.parent.is_dir() or path.parent.name in _OUR_FOLDERS
    return "@" in model or bool(_OWNERLESS.fullmatch(model)) or not in_local_folder


def is_pinned(name: str) -> bool:
    return bool(_NAME.fullmatch(name) and _COMMIT.search(name))


def repository(name: str) -> str:
    return name.partition("@")[0]


def fetch(name: str, files: Iterable[str], progress: bool = False) -> Path:
    """The folder in Hugging Face's cache with those of `files` that exist. It is named after its commit."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    revision = name.rpartition("@")[2] if "@" in name else None
    try:
        with nullcontext() if progress else disable_progress_bars():
            return Path(snapshot_download(repository(name), revision=revision, allow_patterns=list(files)))
    except Exception as error:  # The hub's errors share no base class with its HTTP client's.
        cause = " ".join(str(error).split())[:400]
        raise UserError(f"{name} does not exist here, and could not be fetched from Hugging Face: {cause}") from None


def pinned(name: str, fetched: Path) -> str:
    """The name with its commit, so that it means the same files for ever."""
    return name if is_pinned(name) else f"{name}@{fetched.name}"


def is_pin_of(pin: str, name: str) -> bool:
    """Whether `pin` is what `name` meant at some time: a commit of a hub name, or a checkpoint of a run."""
    if is_pinned(pin):
        return name in (pin, pin.rpartition("@")[0])
    path = user_path(name).resolve()
    return Path(pin) == path or Path(pin).parent == path / "checkpoints"

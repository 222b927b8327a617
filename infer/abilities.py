"""What can be asked of a model, by its config alone."""

from ..configs import ModelConfig, UserError

_JOBS = {
    "tokens": "is an encoder, which sees all of a text at once",
    "labels": "is a classifier",
    "tags": "tags words",
    "reward": "is a reward model",
    "replaced": "tells which tokens were replaced",
    "contrast": "matches images with captions",
}


def require_generation(model: ModelConfig) -> None:
    if not model.causal or model.head != "tokens":
        raise UserError(f"this model {_JOBS[model.head]}, so it cannot continue a text; use `manyheads predict`")


def is_chat(model: ModelConfig, chat: bool | None, system: str | None = None) -> bool:
    """Whether prompts are a user's turns. Unless told, they are if the model was tuned so or has a `system` message."""
    if system is not None and chat is False:
        raise UserError("a system message belongs to a chat; leave out --system or --no-chat")
    if model.translates and (chat or system is not None):
        raise UserError("an encoder-decoder takes its prompt as it is; leave out --chat and --system")
    return not model.translates and (model.chat or system is not None) if chat is None else chat

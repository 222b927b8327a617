"""The families of `transformers` that we read and write."""

from .hf_decoders import DECODERS
from .hf_encoders import ENCODERS
from .hf_recurrent import RECURRENT
from .hf_translators import TRANSLATORS
from .hf_vision import VISION

# By `model_type`. A model that fits several is exported as the first.
FAMILIES = DECODERS | RECURRENT | ENCODERS | TRANSLATORS | VISION

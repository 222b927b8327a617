"""Linear attention (Katharopoulos et al., 2020)."""

from .attention import Attention


class LinearAttention(Attention):
    pass

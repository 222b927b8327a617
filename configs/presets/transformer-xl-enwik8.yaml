# The 12-layer Transformer-XL for enwik8, 41M parameters.
extends: transformer-xl

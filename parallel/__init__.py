"""The mesh, and the tensor, pipeline and ZeRO wrappers that are applied to a model from outside.

This file imports nothing, as `job` must be usable before torch is loaded.
"""

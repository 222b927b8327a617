"""Our checkpoint format, which holds tensors under the model's own names and knows nothing of layouts.

This file imports nothing, as `store` must be usable without torch.
"""

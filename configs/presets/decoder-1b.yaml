# The default recipe with about 1b parameters, trained on 20B tokens.
extends: decoder
model: {layers: 20, width: 2048, heads: 16, kv_heads: 4, vocab_size: 32768}
data: {seq_len: 2048}
train: {batch: 512, tokens: 20B}

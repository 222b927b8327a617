# The default recipe with about 7b parameters, trained on 140B tokens.
extends: decoder
model: {layers: 36, width: 4096, heads: 32, kv_heads: 8, vocab_size: 32768}
data: {seq_len: 4096}
train: {batch: 512, tokens: 140B}
parallel: {zero: 2}

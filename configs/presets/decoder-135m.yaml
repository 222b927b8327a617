# The default recipe with about 135m parameters, trained on 2.7B tokens.
extends: decoder
model: {layers: 12, width: 768, vocab_size: 32768}
data: {seq_len: 1024}
train: {batch: 256, tokens: 2.7B}

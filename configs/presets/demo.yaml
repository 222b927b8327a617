# A small decoder that learns Python from the standard library on this machine, in a minute or two.
extends: decoder
model: {layers: 4, width: 128}
data: {path: python-stdlib, seq_len: 128}
train: {batch: 32, steps: 400}
eval: {every: 100, tokens: 50k, prompt: "def parse(self, "}

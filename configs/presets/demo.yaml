# A small decoder that learns Python from the standard library on this machine, in a minute or two.
extends: decoder
model: {layers: 4, width: 128}
data: {path: python-stdlib, seq_len: 128}
train: {batch: 32, steps: 600}
eval: {every: 200, tokens: 50k, prompt: "def parse(self, "}

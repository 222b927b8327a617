# The same model, sized for tens of thousands of pairs, such as Multi30k, on a laptop.
extends: transformer
model: {layers: 3, width: 256, heads: 4}
data: {seq_len: 64}
train: {batch: 32, steps: 2000}
optim: {schedule: wsd}
checkpoint: {every: 100}
eval: {every: 500}

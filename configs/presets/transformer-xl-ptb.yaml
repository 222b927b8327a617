# A Transformer-XL of the paper's 24M parameters for Penn Treebank. The paper gives no shape or schedule, so these
# are ours, and its variational dropout and weight averaging are not used.
extends: transformer-xl
model:
  layers: 16
  width: 360
  heads: 10
  ffn_width: 900
  memory: 70
  vocab_size: 10000
  dropout: 0.3
  ffn_dropout: 0.2
  attention_dropout: 0.2
data: {seq_len: 70}
train: {batch: 32, steps: 40k}
optim: {lr: 3e-4, warmup_steps: 3000, weight_decay: 0.1}
eval: {every: 1000, memory: 280, max_distance: 140}

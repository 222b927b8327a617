# Jamba's pattern (Lieber et al., 2024), at 386M parameters: Mamba with attention in every eighth block, and experts in
# every second.
model:
  layers: 16
  width: 512
  heads: 8
  kv_heads: 2
  vocab_size: 65536
  mixer: mamba
  attention_every: [8, 4]
  position: none
  experts: 16
  experts_every: [2, 1]
  normalize_experts: false
data: {seq_len: 2048}
train: {batch: 256, tokens: 10B}

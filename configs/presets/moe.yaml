# Mixtral's architecture (Jiang et al., 2024) at 521M parameters, of which 181M work on each token.
model: {layers: 12, width: 768, heads: 12, kv_heads: 4, vocab_size: 32000, experts: 8, norm_eps: 1e-5, qk_norm: false}
data: {seq_len: 2048}
train: {batch: 256, tokens: 10B}

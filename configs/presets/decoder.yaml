# The tuned default, at a size for a laptop. Its recipe is the schema's defaults: RoPE, RMSNorm, QK-norm,
# SwiGLU, an untied head, zero-initialised outputs, Muon, and a warm-up, stable, decay schedule.
# As an architecture it is Qwen3.
model: {layers: 4, width: 256}
data: {seq_len: 256}
train: {batch: 8, steps: 4000}

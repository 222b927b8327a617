# T5 small, 60M (Raffel et al., 2019). Muon stands in for Adafactor.
model:
  architecture: encoder-decoder
  layers: 6
  width: 512
  heads: 8
  vocab_size: 32128
  position: t5
  attention_scale: 1
  qk_norm: false
  ffn: relu
  tie_embeddings: true
  scale_logits: true
  dropout: 0.1
  attention_dropout: 0.1
  ffn_dropout: 0.1
data: {seq_len: 512, noise: spans}
train: {batch: 128, steps: 524288}
eval: {every: 5000}

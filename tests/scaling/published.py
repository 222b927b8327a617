"""Speeds that other trainers have published, in bf16 tokens a second on one H100, and the runs that they are of."""

_MPT = "model.position=alibi model.vocab_size=50368 model.layers=24"
_OLMO = "model.layers=16 model.width=2048 model.heads=16 model.kv_heads=16 model.ffn_width=8192 model.vocab_size=100352"

# (who and what, our config, GPUs, tokens a second and GPU). Where the source names no GPU count, it is one node.
SPEEDS = [
    ("llm.c, GPT-2 124M", "gpt2", 8, 468_000),
    ("llm.c, GPT-2 1.56B", "gpt2-xl train.batch=1024", 8, 46_800),
    ("llm-foundry, 760M", f"gpt2 {_MPT} model.width=1536 model.heads=12", 8, 78_581),
    ("llm-foundry, 1.3B", f"gpt2 {_MPT} model.width=2048 model.heads=16 data.seq_len=2048", 8, 45_455),
    ("OLMo-core, 1B", f"llama {_OLMO} data.seq_len=4096", 8, 55_000),
    ("torchtitan, Llama 8B", "llama-8b train.batch=16", 8, 6_667),
]
# Megatron-LM reports this range of MFU, from 2B to 462B parameters.
MEGATRON_MFU = 0.41, 0.49
MEGATRON_RUNS = [("llama-7b", 128), ("llama-13b", 256), ("llama-70b train.batch=1024 data.seq_len=4096", 512)]

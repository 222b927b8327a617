"""Where one training step's time goes, by kernel, in one process.

python benchmarks/step_profile.py CONFIG [KEY=VALUE ...]
"""

import statistics
import sys
import time

import torch

from manyheads.configs import load_config
from manyheads.configs.arithmetic import flops_per_token
from manyheads.train import preflight
from manyheads.train.machine import open_machine
from manyheads.train.state import RunState
from manyheads.train.task import NextTokenTask
from manyheads.train.trainer import Trainer

if __name__ == "__main__":
    config, corpus = preflight.open_data(load_config(sys.argv[1], sys.argv[2:]))
    with open_machine(config) as machine:
        task, layout, gpu = (
            NextTokenTask(config, corpus.eos_id, machine.mesh.device),
            machine.layout,
            torch.cuda.is_available(),
        )
        rows = RunState().batches(config, corpus).rows(0, range(config.train.batch))
        trainer, batch = Trainer(config, machine, task), task.batch(rows, layout.micro_batch * layout.micro_batches)
        seconds = []
        for step in range(8):
            started = time.perf_counter()
            trainer.step(step, batch, 1e-4)
            seconds.append(time.perf_counter() - started)
        with torch.profiler.profile() as profile:
            trainer.step(8, batch, 1e-4)

    speed = rows.targets.size / statistics.median(seconds[2:])
    flops = speed * flops_per_token(config.model, config.data.seq_len)
    print(f"{machine}\nfirst step {seconds[0]:.1f} s, then {speed:,.0f} tokens/s, {flops / 1e12:.3g} TFLOP/s")
    if gpu:
        print(f"peak memory {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")
    times = [
        (event.self_device_time_total if gpu else event.self_cpu_time_total, event) for event in profile.key_averages()
    ]
    for microseconds, event in sorted(times, key=lambda pair: -pair[0])[:25]:
        print(f"{microseconds / 1000:9.1f} ms {event.count:6} x {event.key[:100]}")

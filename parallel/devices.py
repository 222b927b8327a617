"""The device that a rank computes on, and the choices that depend on it."""

import ctypes
import os
import platform
import shutil
import sysconfig
from pathlib import Path

import torch

from ..configs import Config, UserError
from ..configs.arithmetic import worth_compiling
from ..configs.gpus import GPUS, find_gpu
from .job import Job

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def gpu_count() -> int:
    return torch.cuda.device_count()


def claim_device(job: Job) -> torch.device:
    if not (gpus := gpu_count()):
        _keep_freed_memory()
        return torch.device("cpu")
    if job.local_rank >= gpus and not job.from_srun:
        raise UserError(
            f"{job.local_ranks} ranks were started on a machine with {gpus} GPUs; start one for each, "
            "or hide them with CUDA_VISIBLE_DEVICES= to use the CPU"
        )
    torch.cuda.set_device(job.gpu(gpus))
    return torch.device("cuda", job.gpu(gpus))


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return DTYPES[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def should_compile(config: Config, device: torch.device, ranks: int) -> bool:
    """The answer rests on the whole run's length, not on what is left, so that a resumed run rounds alike."""
    compiler = os.environ.get("CXX", "g++" if platform.system() == "Linux" else "clang++")
    available = shutil.which(compiler) and Path(sysconfig.get_path("include"), "Python.h").exists()
    if config.train.compile is True and not available:
        raise UserError(f"train.compile=true needs {compiler} and Python's headers; install them, or use auto")
    if config.train.compile != "auto":
        return config.train.compile
    if device.type == "cpu":
        ranks *= torch.get_num_threads()
    return bool(available) and worth_compiling(config, ranks, device.type == "cuda")


def gpu_bytes(device: torch.device) -> int | None:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def peak_flops(device: torch.device) -> float | None:
    kind = find_gpu(device_name(device))
    return GPUS[kind].tflops * 1e12 if kind else None


def _keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the kernel, so each step would fault all its tensors in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)

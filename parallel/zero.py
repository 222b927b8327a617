"""DeepSpeed ZeRO, and the only file that knows DeepSpeed's insides.

All weights go into one parameter group, so the optimizer sees one flat fp32 partition with its whole gradient
and can take the norm, clip and skip by itself. DeepSpeed would otherwise reduce the norm once per group, and
deadlock between pipeline stages that have different groups.
"""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..configs import Config
from ..configs.arithmetic import ZERO_BUCKET
from ..model import Batch, Network
from .mesh import Mesh

_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter")


class Zero:
    """Built in two moves: `on_layer` for each layer as it is made, then `start` for the whole network."""

    def __init__(self, config: Config, mesh: Mesh, dtype: torch.dtype) -> None:
        self._deepspeed = _import_deepspeed(mesh.device)
        self._stage, self._mesh = config.parallel.zero, mesh
        self._settings = _settings(config, mesh, dtype)
        self._mpu = SimpleNamespace(
            get_data_parallel_group=lambda: mesh.data.group,
            get_data_parallel_rank=lambda: mesh.data.rank,
            get_data_parallel_world_size=lambda: mesh.data.size,
            get_model_parallel_group=lambda: mesh.model.group,
            get_model_parallel_rank=lambda: mesh.tensor.rank,
            get_model_parallel_world_size=lambda: mesh.model.size,
        )

    def on_layer(self, layer: nn.Module) -> None:
        if self._stage == 3:
            self._deepspeed.zero.Init(layer, self._mesh.data.group, config_dict_or_path=self._settings, mpu=self._mpu)

    def start(self, network: Network, optimizer: torch.optim.Optimizer) -> None:
        self._engine, self._zero, *_ = self._deepspeed.initialize(
            model=network, optimizer=optimizer, config=self._settings, mpu=self._mpu
        )
        self._zero.loss_scaler.raise_error_at_min_scale = False
        self._network = network
        if self._stage == 3:
            # Gather a layer's weights together, with no hooks inside it to break a compiled graph. Marked
            # as leaves before `initialize`, layers would also lose the hooks that reduce each gradient.
            self._zero.parameter_offload.destroy()
            for layer in network.layers.values():
                self._deepspeed.utils.set_z3_leaf_module(layer, True)
            self._zero.parameter_offload.setup_zero_stage3_hooks()
        elif self._mesh.data.size == 1:
            # Alone, it would still copy all gradients into a bucket and back.
            assert hasattr(self._zero, "buffered_reduce_fallback"), "ZeRO no longer reduces gradients as we expect"
            self._zero.buffered_reduce_fallback = lambda *_, **__: None
        for weight in network.parameters():
            weight.grad_dtype = torch.float32

    @property
    def master(self) -> Tensor:
        """This rank's partition of the fp32 weights."""
        zero = self._zero
        (flat,) = zero.fp32_partitioned_groups_flat if self._stage == 3 else zero.single_partition_of_fp32_groups
        return flat

    def held(self, weight: Any) -> tuple[Tensor, int]:
        """What this rank stores of a flattened weight, perhaps with padding after it, and where that starts."""
        if self._stage == 3:
            return weight.ds_tensor.detach(), len(weight.ds_tensor) * self._mesh.data.rank
        return weight.detach().view(-1), 0

    def publish_master(self) -> None:
        """Make the network's weights follow a `master` that was written to."""
        if self._stage == 3:
            self._zero._partition_all_parameters()
            self._zero._reassign_or_swap_out_partitioned_parameters(0)
        else:
            self._zero.update_lp_params()

    @property
    def loss_scale(self) -> float:
        return self._zero.loss_scale

    @property
    def ranks_averaged(self) -> int:
        """Stage 3 can only average gradients over the data ranks, so it is given that many times more."""
        return self._mesh.data.size if self._stage == 3 else 1

    @property
    def scaler_state(self) -> dict[str, float]:
        """Empty unless the loss scale is dynamic, as in fp16."""
        scaler = self._zero.loss_scaler
        return {name: getattr(scaler, name) for name in _SCALER_STATE if scaler.dynamic}

    @scaler_state.setter
    def scaler_state(self, state: dict[str, float]) -> None:
        for name in self.scaler_state.keys() & state.keys():
            setattr(self._zero.loss_scaler, name, state[name])

    def forward_backward(self, batch: Batch, scale: Tensor, last: bool) -> Tensor:
        """One micro-batch. Gradients are reduced while the `last` one's backward pass runs."""
        self._engine.set_gradient_accumulation_boundary(last)
        with self._release_saved_weights():
            loss = self._engine(batch)
        self._engine.backward(loss * scale * self.ranks_averaged)
        return loss.detach()

    def step(self) -> None:
        """Calls the optimizer, unless DeepSpeed finds that the gradients overflowed."""
        self._engine.step()

    def close(self) -> None:
        self._engine.destroy()

    @contextmanager
    def _release_saved_weights(self) -> Iterator[None]:
        """Autograd saves views of weights, which would keep all that stage 3 gathers alive until the backward pass."""
        if self._stage != 3:
            yield
            return
        gathered: dict[int, Tensor] = {}

        def note_weights(layer: nn.Module, _: Any) -> None:
            gathered.clear()
            gathered.update({weight.data_ptr(): weight for weight in layer.parameters()})

        def pack(tensor: Tensor) -> Any:
            weight = gathered.get(tensor.data_ptr())
            if weight is None or weight.data_ptr() != tensor.data_ptr() or weight.dtype != tensor.dtype:
                return tensor.detach()
            return weight, tensor.shape, tensor.stride()

        def unpack(saved: Any) -> Tensor:
            return saved if isinstance(saved, Tensor) else saved[0].detach().as_strided(*saved[1:])

        hooks = [layer.register_forward_pre_hook(note_weights) for layer in self._network.layers.values()]
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield
        for hook in hooks:
            hook.remove()


def _import_deepspeed(device: torch.device) -> ModuleType:
    os.environ["DS_ACCELERATOR"] = device.type
    os.environ["LOCAL_RANK"] = str(device.index or 0)
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # Otherwise it spends half a minute compiling a shared-memory all-reduce that gloo makes needless.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if device.type == "cpu":
        # torch computes fp16 on any CPU, if slowly, and that lets loss scaling be tried without a GPU.
        accelerator: Any = deepspeed.get_accelerator()
        accelerator.is_fp16_supported = lambda: True
    deepspeed.init_distributed(auto_mpi_discovery=False)
    return deepspeed


def _settings(config: Config, mesh: Mesh, dtype: torch.dtype) -> dict[str, Any]:
    parallel = config.parallel
    zero: dict[str, Any] = {
        "stage": parallel.zero,
        # Contiguous buckets have the weights' type, and would round the gradients to 16 bits.
        "contiguous_gradients": False,
        "overlap_comm": mesh.data.size > 1 and parallel.pipeline == 1,
        "reduce_bucket_size": ZERO_BUCKET,
    }
    if parallel.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": mesh.device.type == "cuda"}
    if parallel.zero == 3:
        zero |= {
            "sub_group_size": 2**62,
            "memory_efficient_linear": False,
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 0,
        }
    elif not parallel.offload:
        zero["compute_grad_norm"] = False
    return {
        "zero_optimization": zero,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16, "initial_scale_power": 16, "hysteresis": 1},
        "communication_data_type": "fp32",
        # Without offload, at stage 1 this key would select another optimizer, which loses a pipeline's gradients.
        **({"data_types": {"grad_accum_dtype": "fp32"}} if parallel.zero == 3 or parallel.offload else {}),
        # We count micro-batches and divide the loss ourselves. A pipeline's backward passes go round the
        # engine, which then reduces the gradients in its step.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": parallel.pipeline == 1,
        "gradient_allreduce_op": "mean" if parallel.zero == 3 else "sum",
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }

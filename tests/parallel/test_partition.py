import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from manyheads.checkpoint.boxes import boxes_of
from manyheads.parallel.partition import Partition
from manyheads.parallel.splits import Shard


@given(
    st.lists(st.lists(st.integers(1, 5), max_size=3), min_size=1, max_size=4),
    st.sampled_from([1, 3]),
    st.integers(1, 7),
    st.integers(1, 4),
)
def test_the_ranks_boxes_tile_every_weight_exactly_once(shapes, stage, data, tensor):
    wholes = {str(index): torch.arange(1.0, math.prod(shape) + 1).view(shape) for index, shape in enumerate(shapes)}
    rebuilt = {name: torch.zeros_like(whole) for name, whole in wholes.items()}
    for t in range(tensor):
        shards, slices = [], []
        for name, whole in wholes.items():
            if whole.ndim:
                size = -(-whole.shape[-1] // tensor)
                local = torch.nn.functional.pad(whole, (0, size * tensor), value=-99)[..., t * size : (t + 1) * size]
                shards.append(
                    Shard(name, whole.shape, whole.ndim - 1, local.shape, (*[0] * (whole.ndim - 1), t * size))
                )
            else:
                local = whole / tensor
                shards.append(Shard(name, whole.shape, None, whole.shape, ()))
            slices.append(local.flatten())
        # As ZeRO cuts: each weight for itself at stage 3, and all of them end to end before that.
        runs, multiple = (slices, data) if stage == 3 else ([torch.cat(slices)], 2 * data)
        flats = torch.cat([torch.nn.functional.pad(run, (0, -len(run) % multiple)).view(data, -1) for run in runs], 1)
        for d, flat in enumerate(flats):
            partition = Partition(shards, stage, d, data)
            assert partition.size == len(flat)
            for part in map(partition.fragment, range(len(shards))):
                for box in boxes_of(part.shard, flat.narrow(0, part.offset, part.size), part.start):
                    index = tuple(slice(a, a + n) for a, n in zip(box.corner, box.values.shape, strict=True))
                    rebuilt[box.name][index] += box.values
    torch.testing.assert_close(rebuilt, wholes)

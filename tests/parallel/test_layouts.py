"""Any layout gives the run that one process gives."""

import itertools

import pytest
from support import ADAPTIVE, TRANSFORMER, XL, assert_same_run, tiny, train_all

pytestmark = pytest.mark.slow

OPTIMIZERS = "optim.name=muon", "optim.name=adamw"
TYING = "model.tie_embeddings=false", "model.tie_embeddings=true"
GPT2 = "model.position=learned model.norm=layer model.bias=true model.ffn=gelu model.qk_norm=false"
PLUGINS = "model.mixer=mylab:RunningMean model.mixer_options.taps=2 model.ffn=mylab:SquaredRelu"
OLMO2 = "model.qk_norm=wide model.norm_place=output"
PRE_NORM = "model.norm_place=pre optim.name=muon"
# At a high rate, training itself soon amplifies a rounding error past any tolerance.
BF16 = "train.precision=bf16 optim.lr=0.002"
DEEP = "model.layers=7 optim.lr=0.003"


def each(ranks, layout, *choices, model=""):
    return [(ranks, layout, " ".join([model, *chosen]).strip()) for chosen in itertools.product(*choices)]


# (ranks, the keys that must not matter, the keys that name the run)
CASES = [
    *each(1, "train.micro_batch=2", OPTIMIZERS),
    *each(1, "train.micro_batch=2 parallel.zero=2", OPTIMIZERS),
    *each(1, "train.micro_batch=3 parallel.zero=3", OPTIMIZERS),
    *each(1, "train.recompute=full"),
    *each(1, "train.recompute=selective"),
    *each(1, "train.micro_batch=2 parallel.offload=true", OPTIMIZERS),
    *(
        case
        for ranks, zero in itertools.product((2, 3), (1, 2, 3))
        for case in each(ranks, f"parallel.zero={zero} train.micro_batch={ranks - 1}", OPTIMIZERS)
    ),
    *each(3, "parallel.zero=3 train.recompute=selective", model="model.tie_embeddings=true model.init=zero"),
    *each(3, "", model="model.init=zero"),
    *each(3, "", model="train.batch=2"),
    *each(4, "parallel.tensor=2 parallel.zero=3", model="optim.muon_rows=10"),
    *each(2, "parallel.tensor=2", model="optim.muon_rows=32"),
    *each(3, "parallel.zero=3", model=PLUGINS),
    *each(2, "parallel.zero=2 parallel.offload=true train.micro_batch=2"),
    *each(2, "parallel.zero=3 parallel.offload=true train.micro_batch=2"),
    *each(2, "parallel.tensor=2", OPTIMIZERS, TYING),
    *each(2, "parallel.tensor=2 train.micro_batch=3 train.recompute=selective", model=GPT2),
    *each(2, "parallel.tensor=2", model="model.position=alibi model.window=6 data.mask_documents=true"),
    *each(2, "parallel.tensor=2 train.recompute=full", model="model.position=sinusoidal model.norm_place=post"),
    *each(2, "parallel.tensor=2", model=PLUGINS),
    *each(3, "parallel.tensor=3", model="model.heads=6 model.kv_heads=2 model.head_size=8"),
    *each(4, "parallel.tensor=4", OPTIMIZERS, TYING, model="model.kv_heads=1"),
    *each(4, "parallel.tensor=2 parallel.zero=3 train.micro_batch=2", OPTIMIZERS, TYING),
    *each(4, "parallel.tensor=2 parallel.zero=2 train.micro_batch=2", model="model.kv_heads=1"),
    *each(2, "parallel.pipeline=2 train.micro_batch=2", OPTIMIZERS, TYING),
    *each(2, "parallel.pipeline=2 train.micro_batch=7", OPTIMIZERS, TYING),
    *each(2, "parallel.pipeline=2 train.micro_batch=3 parallel.schedule=gpipe", OPTIMIZERS, TYING),
    *each(2, "parallel.pipeline=2 train.micro_batch=1 parallel.schedule=interleaved", OPTIMIZERS, TYING),
    *each(2, "parallel.pipeline=2 train.recompute=full", model="data.mask_documents=true"),
    *each(2, "parallel.pipeline=2 parallel.offload=true", TYING),
    *each(3, "parallel.pipeline=3 train.micro_batch=2", OPTIMIZERS, TYING, model=DEEP),
    *each(3, "parallel.pipeline=3 parallel.schedule=interleaved", model=f"{DEEP} model.tie_embeddings=true"),
    *each(8, "parallel.tensor=2 parallel.pipeline=2 train.micro_batch=2", OPTIMIZERS, TYING),
    *each(8, "parallel.tensor=2 parallel.pipeline=2 parallel.offload=true train.recompute=selective", [BF16]),
    *each(8, "parallel.tensor=2 parallel.pipeline=2 train.micro_batch=2", TYING, model=BF16),
    *each(3, "parallel.zero=3 train.micro_batch=1", OPTIMIZERS, model=BF16),
    *each(3, "parallel.zero=2 train.micro_batch=1", model=BF16),
    *each(4, "parallel.tensor=4", model=f"{BF16} model.kv_heads=1"),
    *each(1, "train.micro_batch=2 train.recompute=full", [TRANSFORMER, XL]),
    *each(2, "parallel.tensor=2 train.recompute=selective", [f"{TRANSFORMER} {PRE_NORM}", f"{XL} {PRE_NORM}"]),
    *each(2, "parallel.tensor=2", [OLMO2, f"{OLMO2} model.kv_heads=1", f"{XL} model.kv_heads=1"]),
    *each(2, "parallel.pipeline=2 parallel.schedule=interleaved", [TRANSFORMER, f"{XL} {ADAPTIVE} model.layers=4"]),
    *each(2, "parallel.pipeline=2", ["model.memory=9"]),
    *each(3, "parallel.zero=3 train.micro_batch=2", [TRANSFORMER, f"{XL} {ADAPTIVE}"]),
    *each(3, "parallel.zero=2 train.micro_batch=1", [TRANSFORMER, f"{XL} {ADAPTIVE}"]),
    *each(3, "parallel.pipeline=3", [f"{TRANSFORMER} {PRE_NORM}", f"{XL} {ADAPTIVE} model.layers=4"]),
    *each(8, "parallel.tensor=2 parallel.pipeline=2 train.micro_batch=2", [TRANSFORMER, f"{XL} {ADAPTIVE}"]),
    *each(4, "parallel.tensor=2 parallel.pipeline=2", [TRANSFORMER, XL], [BF16]),
    *each(
        4,
        "parallel.tensor=2 parallel.pipeline=2",
        model="train.precision=fp16 optim.lr=0.002 model.tie_embeddings=true",
    ),
]


@pytest.fixture(scope="module")
def trained(dataset, pairs, tmp_path_factory):
    """The run directory of a case. The first case of a world size trains all of them."""
    folder, runs = tmp_path_factory.mktemp("layouts"), {}

    def get(case):
        if case not in runs:
            wanted = [other for other in CASES if other[0] == case[0] > 1] or [case]
            paths = [folder / str(len(runs) + index) for index in range(len(wanted))]
            runs.update(zip(wanted, paths, strict=True))
            data = {one: pairs if TRANSFORMER in one[2] else dataset for one in wanted}
            train_all(case[0], [tiny(data[one], runs[one], *one[1].split(), *one[2].split()) for one in wanted])
        return runs[case]

    return get


@pytest.mark.parametrize("case", CASES, ids=lambda case: " ".join(map(str, case)))
def test_a_layout_gives_the_run_of_one_process(trained, case):
    exact = "precision" not in case[2]
    assert_same_run(trained(case), trained((1, "", case[2])), 1e-4 if exact else 1e-2, weights=exact)

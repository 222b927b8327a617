"""Every config key, with its type, default and meaning. The defaults are the `decoder` recipe."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from .fields import (
    DERIVED,
    AnyCase,
    Count,
    Fraction,
    Items,
    NotNegative,
    Patterns,
    Positive,
    Section,
    Size,
    Switch,
    Text,
)
from .model import ModelConfig
from .slurm import SlurmConfig
from .spans import spans_for


class RunConfig(Section):
    dir: Text = ""
    """Where the run lives. Default: `runs/<config name>`."""
    seed: Count = 0
    """The one seed: initial weights, data order and dropout."""
    branch_from: Text | None = None
    """A checkpoint (or a run, for its newest) to continue from under this config, optimizer state included.
    Steps keep counting from the checkpoint's."""


class DataConfig(Section):
    path: Text | None = None
    """A prepared dataset: a folder or an fsspec URL. `python-stdlib` is prepared on first use from the
    source of Python's standard library."""
    mix: dict[Text, Positive] | None = None
    """Instead of `data.path`, a mapping of datasets to weights."""
    seq_len: Size = 256
    """Tokens per sequence."""
    source_len: Size = DERIVED
    """Tokens per sequence on the source side of pairs. Default: what fills both sides about equally."""
    mask_documents: bool = False
    """Keep attention from crossing between documents that are packed into one sequence."""
    noise: Annotated[Literal["masks", "spans", "infilling"] | None, AnyCase] = None
    """How plain text is corrupted for a model to restore: BERT's `masks`, which are an encoder's default, or for an
    encoder-decoder T5's `spans` or BART's `infilling`."""
    noise_rate: Annotated[float, Field(gt=0, le=0.9)] | None = None
    """The share of tokens that the noise hides. Default: 0.15; for `infilling`, 0.3."""
    augment: Annotated[tuple[Annotated[Literal["crop", "shift", "flip"], AnyCase], ...], Items] = ()
    """What is done at random to training images: a resized `crop`, a `shift` by up to an eighth, a `flip` from left
    to right."""
    skip_batches: Count = 0
    """Batches to leave out where this run starts or branches, to step over bad data."""
    cache_dir: Text | None = None
    """Where each node caches a remote dataset."""
    cache_gib: Positive = 50
    """Bound on that cache."""

    @property
    def hidden_share(self) -> float:
        return self.noise_rate or (0.3 if self.noise == "infilling" else 0.15)

    @property
    def sources(self) -> dict[str, float]:
        return dict(self.mix or ({self.path: 1.0} if self.path else {}))


class TrainConfig(Section):
    steps: Size = 4000
    """Length of the run in optimizer steps."""
    tokens: Size | None = None
    """Instead of `train.steps`, its length in tokens (`2e9` or `2B`), rounded up to a whole step."""
    epochs: Positive | None = None
    """Instead of `train.steps`, its length in passes over the training data."""
    batch: Size = 8
    """Sequences per optimizer step over the whole job. Short records are packed, several to a sequence."""
    balance: NotNegative = 0.01
    """Weight of the loss that evens out the load of each block's experts."""
    label_smoothing: Fraction = 0
    """The share of each target that is spread evenly over the vocabulary. Evaluation does not smooth."""
    freeze: Annotated[tuple[Text, ...], Patterns] = ()
    """Weights to leave as they are, by patterns of their names or their modules': `embedding,blocks.{0..5},*.bias`."""
    micro_batch: Size | None = None
    """Most sequences per forward pass on one rank. Default: what fits the device."""
    precision: Annotated[Literal["auto", "bf16", "fp16", "fp32"], AnyCase] = "auto"
    """Type of weights and activations. Gradients, master weights and moments are always fp32. `auto` is bf16
    where the hardware has it, else fp16 on a GPU and fp32 on a CPU."""
    compile: Annotated[Literal["auto", True, False], Switch] = "auto"
    """Compile the blocks and the loss. `auto` does so where there is a compiler and the run is long enough to
    repay it."""
    recompute: Annotated[Literal["none", "selective", "full"], AnyCase] = "none"
    """Save memory by recomputing activations in the backward pass: all but matrix products, or all."""
    deterministic: bool = False
    """Use only deterministic GPU kernels, so that a resumed run is bit-identical there too."""
    stop_at: Size | None = None
    """Save and exit 0 after this step, leaving the schedule as it is."""
    patience: Count = 50
    """Stop as diverged after this many bad steps in a row. 0 never stops."""

    @property
    def last_step(self) -> int:
        return min(self.steps, self.stop_at or self.steps)


class OptimConfig(Section):
    name: Annotated[Literal["muon", "adamw"], AnyCase] = "muon"
    """`muon` updates the blocks' matrices with Muon and the rest with AdamW. From `model.pretrained` the default
    is `adamw`."""
    lr: Positive = DERIVED
    """Peak learning rate. Muon's updates are scaled to AdamW's size, so both take similar rates.
    Default: 0.1 / sqrt(width) for Muon; 0.8 / width, at most 0.004, for AdamW; after post-norm blocks, 0.36 / width,
    at most 0.002; from `model.pretrained`, 0.0012 / sqrt(width), times 10 under LoRA, over 10 for DPO and over 3
    for PPO."""
    embedding_lr_scale: Positive = DERIVED
    """The input embeddings' rate as a multiple of `optim.lr`. Default: sqrt(width) for unit embeddings,
    else 1."""
    schedule: Annotated[Literal["wsd", "cosine", "inverse_sqrt"], AnyCase] = "wsd"
    """What follows the warm-up: a constant rate and then a linear decay, a cosine, or 1 / sqrt(step)."""
    warmup_steps: Count = DERIVED
    """Steps of linear warm-up. Default: a twentieth of the run, at most 1,000; with post-norm blocks, a
    fifth, at most 4,000; from `model.pretrained`, a tenth, at most 1,000."""
    decay_steps: Count = DERIVED
    """Length of `wsd`'s final decay. Default: 40% of the run."""
    final_lr_scale: Annotated[float, Field(ge=0, le=1)] = 0
    """Where `wsd` and `cosine` end, as a multiple of `optim.lr`."""
    weight_decay: NotNegative = 0.1
    """Decoupled decay of the blocks' matrices and the output embeddings."""
    beta1: Fraction = DERIVED
    """AdamW's decay of the first moment. Default: 0.8 beside Muon, else 0.9."""
    beta2: Fraction = DERIVED
    """AdamW's decay of the second moment. Default: what averages over 400,000 tokens, from 0.95 to 0.995."""
    eps: Positive = 1e-8
    """Added to AdamW's denominator."""
    momentum: Fraction = 0.95
    """Muon's Nesterov momentum. It begins at its cube, and rises to this over 1,000 steps."""
    muon_rows: Count = DERIVED
    """Muon orthogonalises bands of this many rows, which is cheaper. 0, or a number that does not divide a matrix,
    takes it whole. Default: 64 from a width of 256, if a step has fewer than 16 x width tokens; else 0."""
    clip: NotNegative = 1
    """Largest gradient norm. 0 does not clip."""


class LoraConfig(Section):
    rank: Annotated[Count, Field(le=4096)] = 0
    """Above 0, keep the weights of `model.pretrained` as they are, and train adapters of this rank."""
    alpha: Positive = 32
    """An adapter's product is multiplied by alpha / rank."""
    dropout: Fraction = 0
    """Applied to the adapters' inputs."""
    targets: Annotated[tuple[Text, ...], Patterns] = ()
    """The linear layers to adapt, by patterns of their names or the ends of those: `q,v`, `blocks.{8..11}.ffn.*`,
    `head`. Default: all in the blocks."""


class RlhfConfig(Section):
    method: Annotated[Literal["reward", "dpo", "ppo"] | None, AnyCase] = None
    """What is learned from preferences or prompts: a `reward` model, or a policy by `dpo` or `ppo`."""
    beta: Positive = 0.1
    """How tightly the policy is held to the starting model: DPO's beta, and the weight of PPO's KL penalty."""
    reward: Text | None = None
    """PPO's reward: a MODEL that is a reward model, or `package.module:function` of your own."""
    max_tokens: Size = 128
    """The longest answer that PPO samples."""
    epochs: Annotated[Size, Field(le=100)] = 4
    """PPO's updates on each step's answers."""
    clip: Positive = 0.2
    """How far PPO lets the ratio of new to old probability stray from 1, and a value from its old one."""
    gae_lambda: Annotated[float, Field(ge=0, le=1)] = 0.95
    """The decay of generalised advantage estimation."""
    value_weight: NotNegative = 0.1
    """Weight of the value head's loss."""


class ParallelConfig(Section):
    tensor: Size = 1
    """Ranks that split each layer's heads, feed-forward, vocabulary and sequence."""
    pipeline: Size = 1
    """Ranks that split the layers. Data parallelism takes the ranks that are left."""
    zero: Annotated[Count, Field(ge=1, le=3)] = 1
    """ZeRO stage: data ranks share out the optimizer state (1), also gradients (2), also weights (3)."""
    schedule: Annotated[Literal["1f1b", "interleaved", "gpipe"], AnyCase] = "1f1b"
    """Pipeline schedule. `1f1b` becomes `gpipe` when there are fewer micro-batches than stages."""
    interleave: Annotated[Size, Field(ge=2)] = 2
    """Stages per rank under the `interleaved` schedule."""
    offload: bool = False
    """Keep the optimizer state in host memory and step it on the CPU."""
    timeout: Positive = 900
    """Seconds without progress after which the run ends and names the rank that hangs."""


class CheckpointConfig(Section):
    every: Count = 1000
    """Steps between checkpoints; 0 for none by steps. The last step is always saved."""
    minutes: NotNegative = 30
    """Also save when this much time has passed since the last save; 0 for never."""
    keep: Size = 3
    """How many of the newest checkpoints to keep, besides those kept for good."""
    milestone_every: Count = 0
    """Save at multiples of this step and keep those checkpoints for good."""


class EvalConfig(Section):
    every: Count = 500
    """Steps between evaluations; 0 for none before the end. The last step is always evaluated."""
    tokens: Size | None = None
    """Score only this many validation tokens of each dataset."""
    prompt: Text | None = None
    """When training ends, continue this text as a sample."""
    memory: Count | None = None
    """`model.memory` for evaluating and generating, where it may be longer."""
    max_distance: Size = DERIVED
    """`model.max_distance` for evaluating and generating. Default: the greatest distance met in training."""
    same_length: bool = False
    """With a memory, every token attends to exactly as many tokens as the memory holds, wherever it is in its
    sequence."""
    seq_len: Size | None = None
    """`data.seq_len` for evaluating. Under `eval.same_length` it changes only the speed, and by default is as
    long as the memory."""
    streams: Size = 10
    """With a memory, the contiguous parts in which a validation split is read, each from an empty memory."""
    beams: Count = 4
    """The beams with which `eval` translates pairs for BLEU; 0 for no BLEU."""
    length_penalty: NotNegative = 0.6
    """Beam search divides log-probabilities by ((5 + length) / 6) to this power."""


class LogConfig(Section):
    seconds: Positive = 10
    """Time between progress lines when the output is a file."""
    layers_every: Count = 20
    """Steps between each layer's weight and gradient norms in TensorBoard; 0 for none."""
    profile: Size | None = None
    """Profile this step and the next two, and write a trace and a table of where the time went into `logs/`."""


class Config(Section):
    run: RunConfig = RunConfig()
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = OptimConfig()
    lora: LoraConfig = LoraConfig()
    rlhf: RlhfConfig = RlhfConfig()
    parallel: ParallelConfig = ParallelConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    log: LogConfig = LogConfig()
    slurm: SlurmConfig = SlurmConfig()
    # Under the size dial, the values that change with the size of the vocabulary, as long as that is not known.
    _resize: Callable[[int], dict[str, Any]] | None = None

    @property
    def target_len(self) -> int:
        """Tokens per sequence in the last stack."""
        spans = self.data.noise == "spans"
        return spans_for(self.data.seq_len, self.data.hidden_share).target if spans else self.data.seq_len

    @property
    def keeps_pretrained(self) -> bool:
        """Whether the weights of `model.pretrained` are needed for as long as the run is."""
        return self.lora.rank > 0 or self.rlhf.method in ("dpo", "ppo")

    def with_vocabulary(self, size: int) -> Self:
        """A copy for a dataset's vocabulary, where `model.vocab_size` was left to it."""
        config = self.replace((self._resize(size) if self._resize else {}) | {"model.vocab_size": size})
        config._resize = None
        return config

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Plain values by section, with None for what has not been derived yet."""
        values = {
            name: {key: None if value == DERIVED else value for key, value in section.items()}
            for name, section in self.model_dump(mode="json").items()
        }
        if self.train.epochs:
            values["train"]["steps"] = None
        return values

    def by_key(self) -> dict[str, Any]:
        """The same values by their dotted keys."""
        sections = self.to_dict().items()
        return {f"{name}.{key}": value for name, section in sections for key, value in section.items()}

    def replace(self, values: Mapping[str, Any]) -> Self:
        """A copy with these dotted keys changed. Nothing is checked, and nothing is derived again."""
        config = self
        for dotted, value in values.items():
            name, key = dotted.split(".")
            config = config.model_copy(update={name: getattr(config, name).model_copy(update={key: value})})
        return config


SECTIONS: dict[str, type[Section]] = {name: type(section) for name, section in Config()}
KEYS = {f"{name}.{key}": field for name, section in SECTIONS.items() for key, field in section.model_fields.items()}

"""The `model` section: every key of the architecture, and what follows from them for each block."""

from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue

from .fields import DERIVED, AnyCase, Count, Fraction, Items, Positive, Section, Size, Switch, Text, builtin_or_plugin

GATED = ("swiglu", "geglu")
SCANS = ("mamba", "rwkv", "linear")
Layers = Annotated[Size, Field(le=10_000)]


class ModelConfig(Section):
    pretrained: Text | None = None
    """A Hugging Face name or folder, a run or a checkpoint, whose weights this run starts from at step 0. It sets
    the architecture and a gentle recipe. A name may end in `@revision`."""
    architecture: Annotated[Literal["decoder", "encoder", "encoder-decoder", "dual"], AnyCase] = "decoder"
    """A `decoder` continues text, and an `encoder` reads all of a text or an image at once. An `encoder-decoder`
    turns a source into a target. The two stacks of a `dual` model meet only in its head."""
    head: Annotated[Literal["tokens", "labels", "tags", "reward", "replaced", "contrast"], AnyCase] = "tokens"
    """What the model predicts: tokens, a record's label, each word's tag, a reward, which tokens were replaced
    (ELECTRA), or which caption goes with which image (CLIP). Training sets it to suit the records."""
    labels: Annotated[tuple[str, ...], Items] = ()
    """The names of the classes. Training takes them from the dataset."""
    pooler: Annotated[Literal["tanh", "gelu"] | None, AnyCase] = None
    """A dense layer with this activation, before the classes of a whole text."""
    parameters: Size | None = None
    """The size dial (`300M`, embeddings included): sets the shape, batch, warm-up and length that you leave unset."""
    layers: Layers = 4
    """Number of blocks; in an encoder-decoder, of each stack."""
    width: Size = 256
    """Size of the residual stream."""
    heads: Size = DERIVED
    """Query heads. Default: as many heads of size 64 or more as divide the width."""
    kv_heads: Size = DERIVED
    """Key-value heads: 1 is multi-query attention, a divisor of `heads` grouped-query. Default: `heads`."""
    head_size: Size = DERIVED
    """Size of one head. Default: width / heads."""
    ffn_width: Size = DERIVED
    """Hidden size of the feed-forward. Default: 4 x width; if gated, 2/3 of that, rounded up to 64."""
    encoder_layers: Layers | None = None
    """`layers` of the first of two stacks, if they differ."""
    encoder_width: Size | None = None
    """`width` of a dual model's first stack. Default: the same; for ELECTRA's generator, a quarter."""
    encoder_heads: Size | None = None
    """`heads` of a dual model's first stack. Default: the same."""
    encoder_ffn_width: Size | None = None
    """`ffn_width` of the first of two stacks. Default: in proportion to its width."""
    share_layers: bool = False
    """All blocks of a stack have the same weights, as in ALBERT."""
    vocab_size: Size = DERIVED
    """Rows of the embedding. Default: the dataset's vocabulary."""
    position: Annotated[Literal["rope", "alibi", "sinusoidal", "learned", "xl", "t5", "none"], AnyCase] = "rope"
    """How the model knows the order of tokens."""
    rope_base: Positive = 10_000
    """Base of the rotary wavelengths."""
    rope_fraction: Annotated[float, Field(gt=0, le=1)] = 1
    """The share of each head's features that RoPE turns."""
    rope_stretch: Annotated[tuple[Positive, Positive, Positive], Items] | None = None
    """Llama 3's `[factor, short, long]`: wavelengths above `long` tokens grow by `factor`, those below `short`
    stay, and those between are blended."""
    max_positions: Size = DERIVED
    """Rows of the `learned` position table; with other positions, a pretrained model's context. Default:
    `data.seq_len`."""
    position_offset: Count = 0
    """Unused rows at the start of the `learned` table, as RoBERTa and BART have two."""
    position_buckets: Annotated[Size, Field(ge=4)] = 32
    """With `t5` positions, the classes of distance that each have a bias."""
    window: Size | None = None
    """A token attends to itself and at most `window - 1` tokens before it."""
    memory: Count = 0
    """Transformer-XL's recurrence: each block also attends to its inputs at this many tokens before the
    sequence, and each row of the batch reads one contiguous stream."""
    max_distance: Size | None = None
    """With `xl` and `t5` positions, greater distances count as this one. Default for `t5`: 128."""
    norm: Annotated[Literal["rms", "layer"], AnyCase] = "rms"
    """RMSNorm or LayerNorm."""
    norm_place: Annotated[Literal["pre", "post", "output"], AnyCase] = "pre"
    """Normalise the input of each branch, the residual stream after it, or the branch's `output`."""
    parallel_branches: bool = False
    """The mixer and the feed-forward both read the block's input, as in GPT-NeoX."""
    norm_eps: Positive = 1e-6
    """Added to the variance."""
    qk_norm: Annotated[Literal[True, False, "wide"], Switch] = True
    """RMS-normalise each head's queries and keys; `wide` normalises those of all heads together. In
    Mamba, its step, B and C."""
    attention_scale: Positive | None = None
    """What attention's scores are multiplied by. Default: 1 / sqrt(head_size)."""
    bias: Annotated[Literal[True, False, "qkv", "attention", "ffn"], Switch] = False
    """Biases in all of the blocks' linear layers, or only in those named."""
    mixer: Annotated[str, builtin_or_plugin("attention", *SCANS)] = "attention"
    """What mixes tokens: `attention`, `mamba`, `rwkv`, `linear` attention, or `package.module:Class` of your own."""
    mixer_options: dict[str, JsonValue] = Field(default={})
    """Keyword arguments for your own mixer."""
    attention_every: Annotated[tuple[Size, Count], Items] | None = None
    """`[period, offset]`: block `offset` of every `period` has attention instead of `model.mixer`, as in Jamba."""
    mixer_width: Size | None = None
    """Channels of the mixer. Default: 2 x width for Mamba, and the width for RWKV."""
    state_size: Size = 16
    """The size of Mamba's state for each channel."""
    conv_size: Size = 4
    """The tokens that Mamba's convolution spans."""
    step_rank: Size | None = None
    """The rank of the projection that makes Mamba's step. Default: width / 16."""
    ffn: Annotated[str, builtin_or_plugin(*GATED, "gelu", "gelu_tanh", "quick_gelu", "relu", "rwkv", "none")] = "swiglu"
    """The feed-forward: `swiglu`, `geglu`, `gelu`, `gelu_tanh`, `quick_gelu`, `relu`, `rwkv`, `none`, or
    `package.module:Class` of your own."""
    ffn_options: dict[str, JsonValue] = Field(default={})
    """Keyword arguments for your own feed-forward."""
    experts: Annotated[Count, Field(le=4096)] = 0
    """Above 0, each feed-forward is a mixture of this many, each of `ffn_width`."""
    active_experts: Size = 2
    """The experts that each token goes through."""
    normalize_experts: bool = True
    """Make the weights of a token's experts add up to 1."""
    experts_every: Annotated[tuple[Size, Count], Items] | None = None
    """`[period, offset]`: only block `offset` of every `period` has experts."""
    tie_embeddings: bool = False
    """Share the input and output embeddings."""
    embedding_width: Size | None = None
    """Embeddings have this size, and are projected to the width, as in ALBERT."""
    embedding_norm: bool = False
    """Normalise the embeddings. Each stack of an encoder-decoder then has its own norm and positions, as in BART."""
    token_types: Count = 0
    """Rows of BERT's table of token types. All text has the first type."""
    scale_logits: bool = False
    """Divide the logits by the root of the width, as T5 does."""
    adaptive_cutoffs: Annotated[tuple[Size, ...], Items] = ()
    """Ids at which adaptive embeddings and softmax cut the vocabulary into clusters. Those past its end are
    left out."""
    adaptive_shrink: Size = 1
    """Each cluster's embeddings are this many times narrower than the one's before."""
    image_size: Annotated[Size, Field(le=4096)] | None = None
    """The side, in pixels, of the square images that an encoder or a dual model's first stack reads."""
    patch_size: Size = 16
    """The side of the patches that become tokens."""
    channels: Annotated[Size, Field(le=3)] = 3
    """3 for colour, 1 for grey."""
    image_mean: Annotated[tuple[float, ...], Items] = (0.5,)
    """Taken from pixels in [0, 1]: one number, or one for each channel."""
    image_std: Annotated[tuple[Positive, ...], Items] = (0.5,)
    """What they are then divided by."""
    patch_window: Size | None = None
    """Swin's attention: within square windows of this side, which every other block shifts by half."""
    merge_after: Annotated[tuple[Size, ...], Items] = ()
    """After this many blocks, four patches become one of twice the width, as in Swin. Numbers from `layers` up are
    left out."""
    joint_width: Size | None = None
    """The size of CLIP's joint embeddings. Default: the width."""
    dropout: Fraction = 0
    """Applied to the embeddings and to the output of each branch."""
    attention_dropout: Fraction = 0
    """Applied to the attention weights."""
    ffn_dropout: Fraction = 0
    """Applied to the feed-forward's hidden units."""
    init: Annotated[Literal["zero", "gpt2", "normal", "xavier"], AnyCase] = "zero"
    """`zero`: unit embeddings, fan-in matrices, and output projections that start at zero. `gpt2`: a standard
    deviation of 0.02, divided by the root of 2 x layers for output projections. `normal`: 0.02 throughout.
    `xavier`: a variance of 2 / (fan-in + fan-out)."""
    prompt_prefix: Annotated[Literal["eos", "tokenizer"], AnyCase] = "eos"
    """What comes before a prompt: the token that ends documents, or as in `transformers` whatever the tokenizer
    adds, which may be nothing."""
    chat: bool = False
    """A prompt goes through the chat template, as the user's turn. Training on records that did sets this."""
    decoder_start: Count | None = None
    """The id from which an encoder-decoder writes its target. Default: the token that ends documents."""

    @property
    def translates(self) -> bool:
        return self.architecture == "encoder-decoder"

    @property
    def causal(self) -> bool:
        """Whether the tokens of the last stack see only those before them."""
        return self.architecture in ("decoder", "encoder-decoder") or self.head == "contrast"

    @property
    def reads_text(self) -> bool:
        return not self.image_size or self.architecture == "dual"

    @property
    def predicts_tokens(self) -> bool:
        """Whether the head has the vocabulary. In ELECTRA it is the generator's."""
        return self.head == "tokens" or (self.head == "replaced" and self.architecture == "dual")

    @property
    def classes(self) -> int:
        return len(self.labels) if self.head in ("labels", "tags") else 1

    @property
    def encoder_blocks(self) -> int:
        return (self.encoder_layers or self.layers) if self.architecture in ("encoder-decoder", "dual") else 0

    @property
    def blocks(self) -> int:
        """Over both stacks. The encoder's come first."""
        return self.encoder_blocks + self.layers

    @property
    def merges(self) -> list[int]:
        return [count for count in self.merge_after if count < self.layers]

    @property
    def is_uniform(self) -> bool:
        """Whether `at` is the same for all blocks."""
        first_stack = self.architecture == "dual" or self.encoder_ffn_width
        return not (first_stack or self.merge_after or self.attention_every or self.experts_every)

    def at(self, block: int) -> Self:
        """With the sizes, mixer and experts of this block, counted from 0 over both stacks. The head is one more."""
        if self.is_uniform:
            return self
        changes: dict[str, Any] = {}
        if block < self.encoder_blocks:
            width, heads = self.encoder_width or self.width, self.encoder_heads or self.heads
            changes = {"width": width, "ffn_width": self.encoder_ffn_width or self.ffn_width * width // self.width}
            if (width, heads) != (self.width, self.heads):
                changes |= {"heads": heads, "kv_heads": heads, "head_size": width // heads}
        if growth := sum(count <= block for count in self.merges):
            changes = {key: getattr(self, key) << growth for key in ("width", "heads", "kv_heads", "ffn_width")}
        if self.attention_every and block % self.attention_every[0] == self.attention_every[1]:
            changes |= {"mixer": "attention", "qk_norm": self.qk_norm if self.mixer != "mamba" else False}
        if self.experts_every and block % self.experts_every[0] != self.experts_every[1]:
            changes["experts"] = 0
        return self.model_copy(update=changes)

    def grid(self, block: int = 0) -> int:
        """The patches along a side of the image that this block reads, or 0 if it reads text."""
        if not self.image_size or 0 < self.encoder_blocks <= block:
            return 0
        return self.image_size // self.patch_size >> sum(count <= block for count in self.merges)

    def image_tokens(self, block: int = 0) -> int:
        """The patches, and without windows a class token."""
        return self.grid(block) and self.grid(block) ** 2 + (not self.patch_window)

    @property
    def mixer_channels(self) -> int:
        return self.mixer_width or self.width * (2 if self.mixer == "mamba" else 1)

    @property
    def step_features(self) -> int:
        return self.step_rank or -(-self.width // 16)

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * self.rope_fraction)

    @property
    def clusters(self) -> list[tuple[range, int]]:
        """The ids and the embedding width of each adaptive cluster. Empty if the vocabulary is not cut."""
        cuts = [cut for cut in self.adaptive_cutoffs if cut < self.vocab_size]
        spans = enumerate(pairwise([0, *cuts, self.vocab_size] if cuts else []))
        return [(range(*span), max(1, self.width // self.adaptive_shrink**index)) for index, span in spans]

    def has_bias(self, place: Literal["qkv", "out", "ffn"]) -> bool:
        return self.bias in (True, place) or (self.bias == "attention" and place != "ffn")

"""Every setting, as one frozen schema. Recipes and flags override its defaults.

A field's docstring is its help text and its entry in docs/settings.md.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from hgclr_dist.config.recipes import merge_settings, read_recipe
from hgclr_dist.errors import UserError, format_suggestion, redact_credentials

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SPLITS = ("train", "dev", "test")

Split = Literal["train", "dev", "test"]
Precision = Literal["auto", "fp32", "bf16"]
Url = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]


def _validate_encoding(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except LookupError:
        raise ValueError("there is no such encoding") from None
    return name


class Section(BaseModel):
    """A group of settings. `model_fields_set` tells explicit values from defaults."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


class Source(Section):
    """How to read documents from a file."""

    text: list[str] | None = Field(default=None, min_length=1)
    """The text column. Repeat it to concatenate several. For a file without a header, pass the column number."""
    labels: list[str] | None = Field(default=None, min_length=1)
    """The label column. Repeat it if each level has its own column."""
    id: str | None = None
    """The id column, or '' for none."""
    split: str | None = None
    """The column that contains train, dev or test, or '' for none."""
    separator: str | None = None
    """The string between the names in a label path, or '' for none. By default it is inferred from the labels."""
    delimiter: str | None = None
    """The string between several labels in one cell, or '' for none. By default it is inferred from the labels."""
    encoding: Annotated[str, AfterValidator(_validate_encoding)] | None = None
    """The encoding of text files, such as cp1252. By default it is detected from their bytes."""
    trim: bool = True
    """Strip whitespace around each text, so that padding cannot change its split."""
    skip_to: Url | None = None
    """Skip invalid rows, and write each to this file with its location and cause. By default one is an error."""
    dev_share: float = Field(default=0.1, gt=0, lt=0.5)
    """The fraction of documents held out to select the best model, if the source has no dev split."""
    test_share: float = Field(default=0.1, ge=0, lt=0.5)
    """The fraction of documents held out for testing, if the source has neither a dev nor a test split."""


class ModelConfig(Section):
    """The text encoder."""

    encoder: Url | None = None
    """A Hugging Face name, directory or URL. By default the dataset's encoder, or else all-MiniLM-L6-v2."""
    max_tokens: int | None = Field(default=None, ge=3)
    """Longer texts are truncated to this length. By default the dataset's limit, or else 512."""
    pooling: Literal["attention", "first"] = "attention"
    """`attention` adds a layer that is initialized to mean pooling. `first` reads the first token, as in the paper."""
    dropout: float | None = Field(default=None, ge=0, lt=1)
    """Replaces every dropout probability. By default the encoder keeps its own, and the other modules use 0.1."""
    attention_dropout: bool = False
    """Keep the encoder's dropout on attention probabilities, which slows training on long texts."""


class MethodConfig(Section):
    """The loss and the positive views."""

    loss: Literal["zlpr", "bce"] = "zlpr"
    """The classification loss. The paper uses `bce`."""
    positives: Literal["guided", "dropout", "random", "adversarial", "none"] = "guided"
    """The source of the positive view. `guided` is HGCLR, and `none` is a flat classifier with one view."""
    view: Literal["paper", "compact"] = "compact"
    """`paper` zeroes the tokens that the positive view drops. `compact` omits them, which is faster."""
    graph: Literal["graphormer", "gcn", "gat", "none"] = "graphormer"
    """The encoder of the taxonomy."""
    names: bool = True
    """Add the embedding of each label's name to its features."""
    spatial: bool = True
    """Add the Graphormer's bias for the distance between labels."""
    edges: bool = True
    """Add the Graphormer's bias for the edges between labels."""
    threshold: float = Field(default=0.02, ge=0, lt=1)
    """The paper's gamma: its view keeps a token that assigns more than this probability to the target labels."""
    keep_share: float = Field(default=0.1, gt=0, le=1)
    """The fraction of each document's tokens that the compact view, or random masking, keeps."""
    view_weight: float = Field(default=0.25, ge=0)
    """The weight of the positive view's classification loss. The paper uses 1."""
    swap_weight: float | None = Field(default=None, ge=0)
    """The weight of the swapped views' loss. By default 1 for long single-path documents, and otherwise 0."""
    name_share: float = Field(default=0.5, ge=0, le=1)
    """The number of label names that are classified as extra documents, per real document."""
    contrast_weight: float = Field(default=0.1, ge=0)
    """The paper's lambda: the weight of NT-Xent in the loss."""
    temperature: float = Field(default=0.1, gt=0)
    """The paper's tau: the temperature of NT-Xent."""
    gumbel_temperature: float = Field(default=1.0, gt=0)
    """The temperature of the token selector's Gumbel-softmax."""


class TrainConfig(Section):
    """The optimizer and the schedule."""

    batch_size: int = Field(default=32, ge=1)
    """Documents per step, over all workers. They are also each other's negatives."""
    micro_batch_size: int | None = Field(default=None, ge=1)
    """The maximum number of documents that a worker encodes at once. It saves memory and keeps all negatives."""
    head_start: bool = True
    """Before the first step, fit the classifier as a linear probe on the frozen encoder."""
    learning_rate: float | None = Field(default=None, gt=0)
    """The encoder's peak learning rate. By default it rises with the batch size and falls with the hidden size."""
    boost: float = Field(default=10, gt=0)
    """The learning-rate multiplier for the word embeddings and the pooling layer's query and key projections."""
    head_learning_rate: float = Field(default=2e-3, gt=0)
    """The peak learning rate of the classifier, the graph encoder, the token selector and the projection head."""
    warmup_steps: int | None = Field(default=None, ge=0)
    """The number of linear warmup steps. By default a tenth of the run, or more at a large batch size."""
    decay: bool = True
    """Decay the learning rate linearly to zero at the last step. Otherwise it stays at its peak."""
    max_epochs: int | None = Field(default=None, ge=1)
    """Stop after this many epochs. Without this or max_steps, a run has 3, or a third of one with --init-from."""
    max_steps: int | None = Field(default=None, ge=1)
    """Stop after this many steps. With max_epochs too, the lower limit applies."""
    eval_every: int | None = Field(default=None, ge=1)
    """Steps between evaluations on dev. By default one epoch."""
    patience: int = Field(default=6, ge=1)
    """Stop after this many evaluations without a better dev Macro-F1."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Determines the initial weights, the order of documents, the Gumbel noise and the dropout masks."""
    checkpoint_every: int | None = Field(default=None, ge=1)
    """Steps between checkpoints. One is also written after each evaluation, and on Ctrl-C or SIGTERM."""
    checkpoint_minutes: float = Field(default=10, gt=0)
    """The maximum time between checkpoints."""


class ClusterConfig(Section):
    """The workers."""

    workers: int | None = Field(default=None, ge=1)
    """The number of training processes. By default one per GPU, or one if there is no GPU."""
    min_workers: int | None = Field(default=None, ge=1)
    """Continue with as few workers as this when nodes are lost, and scale up again when they return."""
    wait_seconds: float = Field(default=300, ge=0)
    """How long to wait for a cluster to have capacity for the workers."""
    zero_stage: int = Field(default=1, ge=0, le=3)
    """What DeepSpeed partitions: nothing (0), optimizer state (1), also gradients (2), also weights (3)."""
    address: str | None = None
    """A Ray cluster's address, or `auto` inside one. `local` starts a private Ray even for one worker."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` uses GPUs if there are any."""


class SpeedConfig(Section):
    """Precision and optimizations."""

    precision: Precision = "auto"
    """The dtype of activations. `auto` is bf16 on GPUs that support it, and otherwise fp32. Weights stay in fp32."""
    kernels: bool | None = None
    """Use the Triton kernels. By default they are used on Ampere and later GPUs."""
    flash: bool = True
    """On GPUs, use fused variable-length attention: the Triton kernel, or without kernels FlashAttention-2."""
    compile: bool = True
    """Use the Triton kernels for the encoder layers' norms, activations and rotary positions too."""
    cuda_graphs: bool = True
    """On GPUs, replay small steps as CUDA graphs."""


class TrackingConfig(Section):
    """Metric logs in addition to metrics.jsonl."""

    tensorboard: bool = False
    """Write TensorBoard events to the run's `tensorboard` directory."""
    wandb: str | None = None
    """Log to this Weights & Biases project."""


class Config(Section):
    """All settings."""

    data: Url | None = None
    """A prepared dataset, or documents to prepare first: a file, a glob, or a directory with a file for each split."""
    out: Url | None = None
    """The output directory."""
    taxonomy: Url | None = None
    """A file of labels and their parents. By default the one in the documents' directory, or else the label paths."""
    init_from: Url | None = None
    """A run or model to start from. It provides the encoder, and the weights of the labels that both have."""
    source: Source = Source()
    model: ModelConfig = ModelConfig()
    method: MethodConfig = MethodConfig()
    train: TrainConfig = TrainConfig()
    cluster: ClusterConfig = ClusterConfig()
    speed: SpeedConfig = SpeedConfig()
    tracking: TrackingConfig = TrackingConfig()

    @classmethod
    def load(cls, *recipes: str | Path, **settings: Any) -> Self:
        """Apply recipes and then `settings` to the defaults. Later values override earlier ones.

        Args:
            *recipes: YAML files, or the names of shipped recipes.
            **settings: Top-level settings, and dictionaries for the sections.

        Raises:
            UserError: A recipe is missing, or a setting is unknown or invalid.
        """
        config = cls()
        for recipe in recipes:
            config = config._apply_overrides(read_recipe(str(recipe)), f"{recipe}: ")
        return config.with_overrides(**settings)

    def with_overrides(self, **settings: Any) -> Self:
        """Return a copy with some settings changed, as in `config.with_overrides(train={"seed": 1})`."""
        return self._apply_overrides(settings, "")

    def with_dotted_overrides(self, settings: Mapping[str, Any]) -> Self:
        """Return a copy with some settings changed, as in `config.with_dotted_overrides({"train.seed": 1})`."""
        config = self
        for name, value in settings.items():
            section, _, key = name.partition(".")
            config = config.with_overrides(**{section: {key: value} if key else value})
        return config

    def get_explicit_settings(self) -> dict[str, Any]:
        """Return every section, with only the values that a recipe, a flag or an argument has set."""
        sections: dict[str, Any] = {name: {} for name, value in self if isinstance(value, Section)}
        return sections | self.model_dump(exclude_unset=True)

    def to_redacted_dict(self) -> dict[str, Any]:
        """Return all settings, without the credentials in URLs."""
        return _redact_values(self.model_dump())

    def validate_for_training(self, *, has_documents: bool = False) -> None:
        """Raise `UserError` for settings that are missing or incompatible. Documents in memory replace `data`."""
        cluster = self.cluster
        if not (self.data or has_documents) or not self.out:
            raise UserError("Pass the documents or the dataset as --data, and the output directory as --out.")
        if cluster.min_workers and cluster.min_workers > (cluster.workers or 0):
            raise UserError("--cluster.min-workers needs --cluster.workers, with a value at least as large.")
        if self.method.positives == "adversarial" and cluster.zero_stage == 3:
            raise UserError("Adversarial positives need unsharded weights. Lower --cluster.zero-stage to 2.")
        if cluster.address and "://" in cluster.address:
            raise UserError("--cluster.address takes `auto` or host:port. For a dashboard URL, use `hgclr submit`.")

    def _apply_overrides(self, overrides: Mapping[str, Any], error_prefix: str) -> Self:
        try:
            return self.model_validate(merge_settings(self.get_explicit_settings(), overrides))
        except ValidationError as error:
            raise UserError(error_prefix + format_validation_error(error)) from None


def flatten_dict(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested dictionaries as one, with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten_dict(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def format_validation_error(error: ValidationError) -> str:
    """Describe the first invalid setting in one sentence."""
    details = error.errors()[0]
    name = ".".join(map(str, details["loc"]))
    if details["type"] == "extra_forbidden":
        valid_names = [*flatten_dict(Config().model_dump()), *Config.model_fields]
        return f"There is no setting {name!r}.{format_suggestion(name, valid_names)}"
    return f"{name} cannot be {details['input']!r}: {details['msg'].lower()}."


def _redact_values(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redact_values(item) for key, item in value.items()}
    return redact_credentials(value) if isinstance(value, str) else value

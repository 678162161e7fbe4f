"""Runs optimizer steps under DeepSpeed ZeRO, and converts between its shards and unsharded tensors.

Importing this module imports DeepSpeed, which selects its accelerator once for the whole process.
"""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hgclr_dist.artifacts.checkpoint import TensorGroups
from hgclr_dist.config.schema import Config
from hgclr_dist.data.loader import StepBatch
from hgclr_dist.encoder.layers import Layer
from hgclr_dist.errors import describe_error
from hgclr_dist.model.hgclr import HgclrModel, ModelOutput
from hgclr_dist.model.inputs import ModelInputs
from hgclr_dist.model.losses import compute_contrastive_loss
from hgclr_dist.runtime.distributed import all_gather_with_grad, get_rank, get_world_size
from hgclr_dist.training import cuda_graphs
from hgclr_dist.training.optimizer import ADAM_MOMENTS
from hgclr_dist.training.step_metrics import StepTotals

with redirect_stdout(sys.stderr):  # DeepSpeed's log handler keeps the stream that is current on import.
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    import deepspeed
    from deepspeed.utils import (
        safe_get_full_optimizer_state,
        safe_set_full_optimizer_state,
        safe_set_local_optimizer_state,
        set_z3_leaf_modules,
    )

# Only DeepSpeed's inference uses this operator, and on a CPU compiling it would take over a minute.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

REDUCE_BUCKET_SIZE = 2**23  # In elements. DeepSpeed's default exceeds the model's size, so nothing would overlap.


class PreparedStep(NamedTuple):
    """A step's batch, and the model's inputs for each micro-batch on the host."""

    batch: StepBatch
    micro_batches: list[ModelInputs]


class _Dispatcher(nn.Module):
    """Lets DeepSpeed's hooks, which surround one module's `forward`, surround any call into the model."""

    def __init__(self, model: HgclrModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class Engine:
    """Trains a model on one worker. A step never synchronizes the host with the device.

    All workers must call the same methods in the same order, since they run collectives.

    Args:
        model: The model, on its device. With static input shapes on a GPU, its steps are replayed as CUDA graphs.
        optimizer: An optimizer whose learning rates are at their peaks.
        config: Provides the ZeRO stage.
        micro_batch_count: The number of micro-batches in a step.
        notify: Receives a message if CUDA graphs are turned off.
    """

    def __init__(
        self,
        model: HgclrModel,
        optimizer: torch.optim.Optimizer,
        config: Config,
        micro_batch_count: int,
        notify: Callable[[str], None] = warnings.warn,
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.device = model.classifier.weight.device
        self._notify = notify
        is_distributed = get_world_size() > 1
        self.zero_stage = config.cluster.zero_stage
        if self.zero_stage == 1 and not is_distributed:  # With nothing to partition, ZeRO 1 would only add copies.
            self.zero_stage = 0
        uses_graphs = cuda_graphs.supports_graphs(self.device) and model.input_builder.static_shapes

        # The learning rates are device tensors, because a graph would replay the scalars that it was captured with.
        self._peak_learning_rates = torch.tensor([group["lr"] for group in optimizer.param_groups], device=self.device)
        self._learning_rates = self._peak_learning_rates.clone()
        for group, learning_rate in zip(optimizer.param_groups, self._learning_rates, strict=True):
            group["lr"] = learning_rate

        # A replayed backward pass delivers all gradients at once, which leaves nothing to overlap.
        self._overlaps_reductions = self.device.type == "cuda" and is_distributed and not uses_graphs
        has_collectives = is_distributed or self.zero_stage > 0
        self._deepspeed = self._initialize_deepspeed(micro_batch_count)
        self._deepspeed.enable_backward_allreduce = has_collectives

        self._graphed_step: cuda_graphs.GraphedStep | None = None
        self._graphed_model: cuda_graphs.GraphedModel | None = None
        if uses_graphs and has_collectives:
            self._graphed_model = cuda_graphs.GraphedModel(model, self.device)
        elif uses_graphs:
            self._graphed_step = cuda_graphs.GraphedStep(
                self.device, lambda inputs: self._step_with_one_pass(inputs, [inputs.document_count])
            )

    def _initialize_deepspeed(self, micro_batch_count: int) -> Any:
        dispatcher = _Dispatcher(self.model)
        zero_config: dict[str, Any] = {
            "stage": self.zero_stage,
            "reduce_bucket_size": REDUCE_BUCKET_SIZE,
            "overlap_comm": self._overlaps_reductions,
        }
        if self.zero_stage in (1, 2):
            zero_config["compute_grad_norm"] = False  # Reading the norm synchronizes the device.
        if self.zero_stage == 3:
            # The operators read parameters without calling the modules that own them. So a layer's parameters are
            # gathered for that layer, and all others for the whole pass.
            set_z3_leaf_modules(dispatcher, [Layer])
            layer_parameters = set(self.model.encoder.layers.parameters())
            for parameter in self.model.parameters():
                if parameter not in layer_parameters:
                    deepspeed.zero.register_external_parameter(dispatcher, parameter)
        deepspeed_config = {
            "train_micro_batch_size_per_gpu": 1,  # Only DeepSpeed's logs use this.
            "gradient_accumulation_steps": micro_batch_count,
            "gradient_clipping": 0.0,
            "zero_optimization": zero_config,
            "zero_allow_untested_optimizer": True,
            "timers": {"throughput": {"enabled": False}},  # This timer synchronizes the device.
        }
        with redirect_stdout(sys.stderr):
            return deepspeed.initialize(model=dispatcher, optimizer=self.optimizer, config=deepspeed_config)[0]

    def prepare_step(self, batch: StepBatch, lr_multiplier: float) -> PreparedStep:
        """Do the host's work for a step. It is safe to call from the loader thread."""
        build_inputs = self.model.input_builder.build_inputs
        return PreparedStep(batch, [build_inputs(micro_batch, lr_multiplier) for micro_batch in batch.micro_batches])

    def run_step(self, prepared_step: PreparedStep) -> Tensor:
        """Launch the forward pass, the backward pass and the update, and return the stacked `StepTotals`."""
        batch, micro_batches = prepared_step
        if len(micro_batches) > 1:
            device_inputs = [inputs.to(self.device) for inputs in micro_batches]
            return self._step_with_gradient_cache(device_inputs, batch.document_counts)
        [inputs] = micro_batches
        self._seed_flash_dropout(inputs)
        if self._graphed_step and self.optimizer.state:  # The first step allocates Adam's state, outside any graph.
            try:
                return self._graphed_step(inputs)
            except RuntimeError as error:  # A failed capture has executed nothing, so the step can start again.
                self._notify(f"Turned off CUDA graphs, since a capture failed: {describe_error(error)}")
                self._graphed_step = None
                self.model.zero_grad()
        return self._step_with_one_pass(inputs, batch.document_counts)

    def step(self, batch: StepBatch, lr_multiplier: float) -> Tensor:
        """Prepare and run a step in the calling thread."""
        return self.run_step(self.prepare_step(batch, lr_multiplier))

    def _step_with_one_pass(self, inputs: ModelInputs, document_counts: list[int]) -> Tensor:
        inputs = inputs.to(self.device)
        self._set_learning_rates(inputs)
        output: ModelOutput = self._deepspeed(lambda: (self._graphed_model or self.model)(inputs))
        classification_loss = output.classification_loss / sum(document_counts)
        contrastive_loss = compute_global_contrastive_loss(self.model, output.projections, document_counts)
        self._backward_and_step(classification_loss + self.model.method.contrast_weight * contrastive_loss)
        return torch.stack(StepTotals(classification_loss, contrastive_loss, output.kept_token_count)).detach()

    def _step_with_gradient_cache(self, micro_batches: list[ModelInputs], document_counts: list[int]) -> Tensor:
        """Differentiate NT-Xent over the whole batch first, and then backpropagate one micro-batch at a time."""
        self._set_learning_rates(micro_batches[0])
        # The label encoder runs once. The gradient of its keys accumulates, and joins the last backward pass.
        label_keys = self._deepspeed(lambda: self.model.compute_label_keys(micro_batches[0]))
        detached_keys = None if label_keys is None else label_keys.detach().requires_grad_()

        with torch.no_grad():
            projection_blocks = [self._run_forward(inputs, detached_keys).projections for inputs in micro_batches]
        projections = torch.cat(projection_blocks).requires_grad_()
        contrastive_loss = compute_global_contrastive_loss(self.model, projections, document_counts)
        [grad_projections] = torch.autograd.grad(self.model.method.contrast_weight * contrastive_loss, projections)
        cached_gradients = grad_projections.split([len(block) for block in projection_blocks])

        micro_batch_totals = []
        for inputs, cached_gradient in zip(micro_batches, cached_gradients, strict=True):
            is_last = inputs is micro_batches[-1]
            output = self._run_forward(inputs, label_keys if is_last else detached_keys)
            classification_loss = output.classification_loss / sum(document_counts)
            surrogate_loss = classification_loss + (output.projections * cached_gradient).sum()
            if is_last and detached_keys is not None:
                # The accumulated gradient already has the factor that `_backward_and_step` applies.
                surrogate_loss = surrogate_loss + (label_keys * detached_keys.grad).sum() / get_world_size()
            self._backward_and_step(surrogate_loss)
            totals = StepTotals(classification_loss, contrastive_loss / len(micro_batches), output.kept_token_count)
            micro_batch_totals.append(torch.stack(totals).detach())
        return torch.stack(micro_batch_totals).sum(0)

    def _run_forward(self, inputs: ModelInputs, label_keys: Tensor | None) -> ModelOutput:
        self._seed_flash_dropout(inputs)
        return self._deepspeed(lambda: self.model(inputs, label_keys))

    def _set_learning_rates(self, inputs: ModelInputs) -> None:
        torch.mul(self._peak_learning_rates, inputs.unpack_tensors().loss.lr_multiplier, out=self._learning_rates)

    def _seed_flash_dropout(self, inputs: ModelInputs) -> None:
        """Seed the one operator that uses torch's generator, so that a second pass or a resumed run has its masks."""
        if self.model.encoder.backends.attention == "flash":
            torch.cuda.manual_seed(inputs.seed % 2**32)

    def _backward_and_step(self, loss: Tensor) -> None:
        """Accumulate gradients. DeepSpeed updates the weights after a step's last micro-batch."""
        with self._join_reductions_on_device():
            # DeepSpeed averages the workers' gradients, and their losses are the terms of a sum.
            self._deepspeed.backward(loss * get_world_size(), scale_wrt_gas=False)
        self._deepspeed.step()

    @contextmanager
    def _join_reductions_on_device(self) -> Iterator[None]:
        """Replace the host synchronization that follows overlapped reductions in ZeRO 1 and 2 with a stream wait."""
        if not (self._overlaps_reductions and self.zero_stage in (1, 2)):
            yield
            return
        accelerator = deepspeed.get_accelerator()
        reduction_stream = self._deepspeed.optimizer.reduction_stream
        accelerator.synchronize = lambda *_: torch.cuda.current_stream().wait_stream(reduction_stream)
        try:
            yield
        finally:
            del accelerator.synchronize

    def iter_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each parameter's name and an unsharded copy. Every worker must exhaust the iterator."""
        for name, parameter in self.model.named_parameters():
            with deepspeed.zero.GatheredParameters(parameter, enabled=self.zero_stage == 3):
                weight = parameter.detach().clone()
            yield name, weight

    def iter_optimizer_state(self, state_key: str) -> Iterator[tuple[str, Tensor]]:
        """Like `iter_weights`, for one of `ADAM_MOMENTS`."""
        self._link_optimizer_state()
        for name, parameter in self.model.named_parameters():
            if self.zero_stage == 0:
                yield name, self.optimizer.state[parameter][state_key].clone()
            else:
                yield name, safe_get_full_optimizer_state(parameter, state_key)

    def load_optimizer_state(self, groups: TensorGroups, completed_steps: int, any_batch: StepBatch) -> None:
        """Restore Adam's moments and step count from a checkpoint's unsharded tensors."""
        self.step(any_batch, lr_multiplier=0.0)  # This allocates the state, and leaves the weights unchanged.
        self._link_optimizer_state()
        for name, parameter in self.model.named_parameters():
            for state_key in ADAM_MOMENTS:
                self._set_optimizer_state(parameter, state_key, groups[state_key][name].to(self.device))
        for state in self.optimizer.state.values():
            state["step"].fill_(completed_steps)

    def _set_optimizer_state(self, parameter: nn.Parameter, state_key: str, value: Tensor) -> None:
        if self.zero_stage == 0:
            self.optimizer.state[parameter][state_key].copy_(value)
        elif self.zero_stage == 3:  # `safe_set_full_optimizer_state` fails unless the world size divides the size.
            world_size = get_world_size()
            padded = nn.functional.pad(value.flatten(), (0, -value.numel() % world_size))
            safe_set_local_optimizer_state(parameter, padded.view(world_size, -1)[get_rank()], state_key)
        else:
            safe_set_full_optimizer_state(parameter, value, state_key)

    def _link_optimizer_state(self) -> None:
        """Repeat DeepSpeed's linking of parameters to Adam's state, which it does when only the first group has any."""
        if self.zero_stage in (1, 2):
            self._deepspeed.optimizer._relink_hp_params_optimizer_state()


def compute_global_contrastive_loss(model: HgclrModel, projections: Tensor, document_counts: list[int]) -> Tensor:
    """Return this worker's term of the mean NT-Xent over the global batch.

    Args:
        model: The model that computed `projections`.
        projections: [2 * local documents, hidden_size], or empty for a flat model.
        document_counts: The number of documents on each rank.
    """
    row_counts = [2 * document_count for document_count in document_counts]
    if model.is_flat:
        return projections.sum() / sum(row_counts)  # A zero that autograd can differentiate.
    projections = model.cast_projections(projections)
    gathered_projections = all_gather_with_grad(projections, row_counts)
    offset = sum(row_counts[: get_rank()])
    temperature = model.method.temperature
    loss = compute_contrastive_loss(projections, gathered_projections, offset, temperature, fused=model.fused)
    return loss / sum(row_counts)

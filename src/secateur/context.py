"""The immutable context that every stage of a run reads."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor, nn

from secateur.calibration.dataset import CalibrationSet
from secateur.config import PruneConfig
from secateur.core.arithmetic import use_fast_matmul
from secateur.core.distributed import get_distributed_context
from secateur.core.journal import Journal
from secateur.core.schema import from_record, to_record
from secateur.core.streaming import get_streamer
from secateur.cost.workload import Workload
from secateur.data.tokenizers import TokenizerSource
from secateur.evaluation.evaluator import Evaluator
from secateur.graph.dependency_graph import DependencyGraph
from secateur.graph.tape_cache import TapeCache
from secateur.importance.minkowski import Minkowski
from secateur.importance.position_weights import PositionWeights, measure_position_weights
from secateur.importance.ranking import Ranking
from secateur.importance.second_order import rank_second_order
from secateur.recovery.training import Trainer
from secateur.search.space import SearchSpace
from secateur.targets.protocol import Builder, BuildInputs


@dataclass(frozen=True, eq=False)
class PruningContext:
    """The cached properties are measurements that no budget affects, made only if a stage needs them."""

    config: PruneConfig
    source_model: nn.Module
    """The caller's model, with its wrappers. Only `dense_model`, a copy, is ever run."""
    dense_model: nn.Module
    masks: Mapping[str, Tensor]
    """Those of `torch.nn.utils.prune`, which were folded into the weights."""
    kept_tensor_names: frozenset[str]
    tokenizers: TokenizerSource
    calibration: CalibrationSet
    graph: DependencyGraph
    tapes: TapeCache
    space: SearchSpace
    build_inputs: BuildInputs
    builder: Builder
    workloads: Mapping[str, Workload]
    """By the name of their cost."""
    evaluators: Mapping[str, Evaluator]
    """By split: "val" and "test"."""
    trainer: Trainer
    journal: Journal
    is_sweep: bool
    start_time: float

    @property
    def importance(self) -> Minkowski | None:
        importance = self.config.importance
        return replace(importance, metric=self.masks) if importance and importance.metric == "mask" else importance

    @cached_property
    def position_weights(self) -> PositionWeights:
        batch = self.calibration.first_batch
        if get_streamer() and batch.task.get_prompt(batch) is not None:
            return {}  # every position of a language model is an output, which is not worth three more passes to weigh
        return measure_position_weights(self.tapes, self.calibration.drawn_batches, self.config.seed)

    @cached_property
    def ranking(self) -> Ranking:
        """Stored in the working directory, whose other results are valid for only one order of the units."""
        needs_curves = self.config.search.needs_curves or not self.config.prunes_only_channels
        if not (record := self.journal.load_snapshot("ranking", str(needs_curves))):
            # Rounding could order two units differently on two kinds of processor.
            record = get_distributed_context().all_gather_object(to_record(rank_units(self, needs_curves)))[0]
            self.journal.save_snapshot("ranking", str(needs_curves), record)
        return from_record(Ranking, record)


@use_fast_matmul()
def rank_units(context: PruningContext, needs_curves: bool) -> Ranking:
    inputs, seed = (context.graph, context.tapes, context.calibration.batches), context.config.seed
    if context.importance is None:
        return rank_second_order(*inputs, seed, journal=context.journal)
    ranking = context.importance.rank_units(*inputs)
    return replace(ranking, curves=rank_second_order(*inputs, seed, ranking.scores).curves) if needs_curves else ranking

"""Numbers in, plan out: which samples make each micro-batch of each step. docs/planning.md has the whole picture."""

from mm_datamodule.planning.packing import pack_lengths
from mm_datamodule.planning.planner import PLANNER_VERSION, Planner
from mm_datamodule.planning.settings import CostModel, PlanSettings, longest_sample
from mm_datamodule.planning.steps import Steps

__all__ = ["PLANNER_VERSION", "CostModel", "PlanSettings", "Planner", "Steps", "longest_sample", "pack_lengths"]

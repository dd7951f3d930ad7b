"""The planner of release 0.1.0, frozen. It tells which rows a checkpoint of that release had trained."""

from mm_datamodule.migrations.first_planner.draws import Group, SampleSizes
from mm_datamodule.migrations.first_planner.planner import EpochPlan, FirstPlanner

__all__ = ["EpochPlan", "FirstPlanner", "Group", "SampleSizes"]

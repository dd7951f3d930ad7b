"""Settings whose unset fields are left to other settings, as a dataset's are to the run's."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class Overridable:
    def overriding(self, defaults: Self) -> Self:
        """Return these settings, with the unset ones taken from `defaults`."""
        return replace(defaults, **{name: value for name, value in vars(self).items() if value is not None})

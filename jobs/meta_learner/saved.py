"""Episodes on disk, which are too many to send to the workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from distgp.tuning.auto.episodes import Episode


@dataclass
class SavedEpisodes:
    """The episodes in some files. Each worker maps them into memory when it first needs one."""

    files: Sequence[Path]

    @cached_property
    def _all(self) -> list[Episode]:
        loaded = {file: torch.load(file, weights_only=False, mmap=True) for file in set(self.files)}
        return [episode for file in self.files for episode in loaded[file]]

    def __len__(self) -> int:
        return len(self._all)

    def __getitem__(self, index: int) -> Episode:
        return self._all[index]

"""The types of arguments and results."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...


class SupportsArray(Protocol):
    def __array__(self) -> Any: ...


DType: TypeAlias = Literal[
    "f32",
    "f64",
    "f16",
    "bf16",
    "i64",
    "i32",
    "u32",
    "i8",
    "u8",
    "bool",
    "f8e4m3",
    "f8e5m2",
    "f4e2m1",
    "i2",
    "u2",
    "u1",
]
Operand: TypeAlias = "SupportsDLPack | SupportsArray | float | Sequence[Operand]"
Shape: TypeAlias = int | Sequence[int]
Path: TypeAlias = str | os.PathLike[str]
Setting: TypeAlias = "Path | float | Sequence[Setting] | None"
Settings: TypeAlias = Mapping[str, Setting]


class Score(NamedTuple):
    """One pass over held-out data. Classes have an accuracy, from 0 to 1, and other labels the two errors."""

    loss: float
    accuracy: float | None
    mae: float | None
    rmse: float | None
    samples: int


class Epoch(NamedTuple):
    """An epoch of training, or as much of one as is done."""

    epoch: int
    loss: float
    samples: int
    seconds: float
    step: int
    learning_rate: float
    valid: Score | None


class Guess(NamedTuple):
    name: str
    score: float


class Completion(NamedTuple):
    text: str
    tokens: list[int]
    end: Literal["stop", "length", "context", "cancelled"]

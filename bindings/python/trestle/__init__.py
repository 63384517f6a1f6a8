"""Trains and runs neural networks. The manual is docs/python.md."""

from trestle import _core
from trestle._core import *  # noqa: F403
from trestle._eager import Descent as Descent
from trestle._eager import Module as Module
from trestle._eager import Random as Random
from trestle._eager import compile as compile
from trestle._eager import engine as engine
from trestle._eager import no_grad as no_grad
from trestle._model import Model as Model
from trestle._model import layer as layer
from trestle._model import load as load
from trestle._types import Completion as Completion
from trestle._types import DType as DType
from trestle._types import Epoch as Epoch
from trestle._types import Guess as Guess
from trestle._types import Score as Score

__version__: str = _core._version()

"""Models, from files or from layers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal

from trestle import _core
from trestle._types import Completion, Epoch, Guess, Operand, Path, Score, Setting, Settings

if TYPE_CHECKING:
    from numpy import ndarray


def layer(type: str, **keys: Setting) -> dict[str, Setting]:
    """A layer's section, for `Model`. `trestle keys TYPE` lists its keys."""
    return {"type": type, **keys}


def load(
    source: Path, *, weights: Path | None = None, settings: Settings | None = None, **keys: Setting
) -> Model:
    """Opens an INI file, a checkpoint, an ONNX, GGUF or Keras file, or a Hugging Face folder or name.

    `keys` are those of [Model], and `settings` has any others as "section.key".
    """
    model = Model.__new__(Model)
    model._handle = _core._load(source, {**(settings or {}), **keys})
    if weights is not None:
        model.load_weights(weights)
    return model


def _section(keys: str | Settings | None) -> str | Settings | None:
    return dict(keys) if isinstance(keys, Mapping) else keys


def _epoch(fields: dict[str, Any]) -> Epoch:
    return Epoch(**fields)._replace(valid=fields["valid"] and Score(**fields["valid"]))


def _is_false(answer: object) -> bool:
    """A comparison of NumPy's numbers, or of tensors, gives a False of their own."""
    return answer is False or (str(getattr(answer, "dtype", "")).endswith("bool") and not answer)


def _told(callback: Callable[[Any], object] | None, news: Callable[[Any], object]) -> object:
    """Only False stops the work, so a callback may return anything else."""
    if callback is None:
        return None
    if not callable(callback):  # Now, and not after an epoch.
        raise TypeError(f"a callback must be a function, not {callback!r}")
    return lambda given: not _is_false(callback(news(given)))


class Model:
    """A network with its weights. Calls from several threads take turns."""

    def __init__(
        self,
        layers: Sequence[str | Settings],
        *,
        optimizer: str | Settings | None = "adam",
        schedule: Settings | None = None,
        settings: Settings | None = None,
        **keys: Setting,
    ) -> None:
        """Each part is a section of an INI file, or only its type. The rest is as for `load`."""
        if isinstance(layers, str | PathLike):
            raise TypeError(f"Model takes a list of layers; to open a file, call load({str(layers)!r})")
        sections = [_section(each) for each in layers]
        self._handle = _core._model(
            sections, _section(optimizer), _section(schedule), {**(settings or {}), **keys}
        )

    def fit(
        self,
        x: Operand | None = None,
        y: Operand | None = None,
        *,
        data: Settings | None = None,
        validation: tuple[Operand, Operand] | Settings | None = None,
        on_epoch: Callable[[Epoch], object] | None = None,
        on_progress: Callable[[Epoch], object] | None = None,
        log: Path | None = None,
        **keys: Setting,
    ) -> list[Epoch]:
        """Trains on x and y, else on `data`, else on the model's own training set.

        `data` has the keys of [train_set], and `keys` those of [Model], which stay set. A callback that
        returns False ends the run. `log` is a folder for TensorBoard.
        """
        valid = (
            dict(zip("xy", validation, strict=True))
            if isinstance(validation, Sequence)
            else _section(validation)
        )
        callbacks = _told(on_epoch, _epoch), _told(on_progress, _epoch)
        history = _core._fit(self._handle, {**(data or {}), "x": x, "y": y}, valid, keys, *callbacks, log)
        return [_epoch(fields) for fields in history]

    def evaluate(
        self, x: Operand | None = None, y: Operand | None = None, *, data: Settings | None = None
    ) -> Score:
        """Scores x and y, else `data`, else the model's test set, else its validation set."""
        return Score(**_core._evaluate(self._handle, {**(data or {}), "x": x, "y": y}))

    def predict(self, x: Operand | Path | Sequence[Path]) -> Any:
        """Takes an array or files, or a list with an array for each input. Several outputs come as a list."""
        return _core._predict(self._handle, x)

    def classify(self, files: Path | Sequence[Path], top: int = 3) -> list[list[Guess]]:
        """The likeliest classes by name, for each image or each row of a table."""
        return [[Guess(**guess) for guess in sample] for sample in _core._classify(self._handle, files, top)]

    def generate(
        self,
        prompt: str | Sequence[Mapping[str, str]],
        *,
        max_tokens: int = 256,
        temperature: float = 1,
        top_k: int = 0,
        top_p: float = 1,
        repetition_penalty: float = 1,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        on_text: Callable[[str], object] | None = None,
    ) -> Completion:
        """Goes on with a text, or answers a list of turns that each have a role and content."""
        sampling = temperature, top_k, top_p, repetition_penalty, seed
        return Completion(
            **_core._generate(self._handle, prompt, max_tokens, *sampling, stop, _told(on_text, str))
        )

    def translate(self, texts: Sequence[str], *, max_tokens: int | None = None) -> list[str]:
        """For a translation model. Each text should be a sentence."""
        return list(_core._translate(self._handle, texts, max_tokens))

    def save(self, path: Path, *, type: str | None = None) -> None:
        """By the ending: .safetensors, .bin, .ini, .onnx or .gguf, and otherwise a Hugging Face folder.

        `type`, such as "Q4_0", is for the matrices of a GGUF file. With "torch", a .safetensors file has only
        weights, with PyTorch's names and layouts.
        """
        _core._save(self._handle, path, type)

    def load_weights(
        self,
        path: Path,
        *,
        partial: bool = False,
        rename: Sequence[str] = (),
        layout: Literal["out-in", "in-out"] | None = None,
    ) -> list[str]:
        """Reads our own files, PyTorch's or Keras's, and returns the names of the weights that it set."""
        return list(_core._load_weights(self._handle, path, partial, rename, layout))

    def weights(self) -> dict[str, ndarray[Any, Any]]:
        """Copies, by "layer:weight"."""
        return dict(_core._weights(self._handle))

    def set_weight(self, name: str, values: Operand) -> None:
        _core._set_weight(self._handle, name, values)

    def summary(self) -> str:
        return str(_core._summary(self._handle))

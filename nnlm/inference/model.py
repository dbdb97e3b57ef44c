"""A trained model on a device."""

from pathlib import Path
from typing import Any, final

from nnlm.backend.device import Device
from nnlm.backend.ops import Ops
from nnlm.data.corpus import Corpus
from nnlm.data.schema import make_examples
from nnlm.data.source import open_data
from nnlm.errors import InputError
from nnlm.inference.evaluate import Evaluator
from nnlm.network.checkpoint import checkpoint_path, load_checkpoint


@final
class Model:
    def __init__(self, path: Path, device: Device) -> None:
        self.path = checkpoint_path(path)
        checkpoint = load_checkpoint(self.path)
        self.config, self.graph = checkpoint.config, checkpoint.graph
        self._digests = checkpoint.progress.get("digests", {})
        self._parameters = checkpoint.place(Ops(device))

    def evaluate(
        self,
        data: Path | None = None,
        mode: str | None = None,
        batch_size: int | None = None,
        chunk_size: int | None = None,
    ) -> dict[str, Any]:
        """The figures that `nnlm eval --json` prints."""
        if mode not in (None, "unordered", "streamed"):
            raise InputError(f"mode '{mode}': choose from unordered, streamed")
        path = data or self._validation_data()
        with open_data(path) as corpus:
            if not data and corpus.digest() != self._digests.get("valid"):
                raise InputError(
                    f"{path} has changed since it was this model's validation set; name it as DATA"
                )
            examples = make_examples(corpus, self.graph.schema)
            evaluator = Evaluator(self._parameters, mode or self.config.training.mode, batch_size, chunk_size)  # type: ignore[arg-type]
            return {"data": str(data or self.config.data.valid)} | evaluator.evaluate(examples)

    def _validation_data(self) -> Path:
        """The run folder's own copy, if it has one: the original may be on another machine."""
        original, prepared = self.config.data.valid, self.path.parent / "data" / "valid.h5"
        if original is None:
            raise InputError(f"{self.path} was trained without validation data; give DATA")
        if prepared.exists():
            with Corpus(prepared) as corpus:
                if corpus.digest() == self._digests.get("valid"):
                    return prepared
        if not original.exists():
            raise InputError(f"the run's validation set, {original}, is no longer there; give DATA")
        return original

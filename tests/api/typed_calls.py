"""A type checker, and so an editor, knows each call's keywords, their types, and which are required.

`mypy` checks this file, and nothing runs it. It reports any other error, and any that is named but absent.
"""

import nnlm

model = nnlm.load("run")
nnlm.prepare_audio(["a.wav"], output="a.h5", mel_bins=80, threads=2)
nnlm.train({"model": {}}, ["training.epochs=1"], device="cpu")
best: dict[str, str] = model.rescore("lists", also=[model, "other"], merge=3).best
scores: list[float] = model.score(["a b"], normalized=False)
model.evaluate(mode="streamed", cache=nnlm.Cache(100))
nnlm.Decoder(["<blank>", "a"], beam=8)
nnlm.prepare_audio("a.wav", output="a.h5", mel_bin=80)  # type: ignore[call-arg]
nnlm.prepare_audio("a.wav")  # type: ignore[call-arg]
nnlm.prepare_audio("a.wav", output="a.h5", mel_bins="80")  # type: ignore[arg-type]
model.rescore()  # type: ignore[call-arg]
model.rescore("lists", marge=3)  # type: ignore[call-arg]
model.score(["a b"], normalised=False)  # type: ignore[call-arg]
model.evaluate(mode="shuffled")  # type: ignore[arg-type]
nnlm.Decoder(["<blank>", "a"], beam=None)  # type: ignore[arg-type]
decoder = nnlm.Decodr  # type: ignore[attr-defined]

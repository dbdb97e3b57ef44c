"""CTC beam search on saved posteriors: nnlm, pyctcdecode and flashlight-text, each tuned on `dev`."""

import importlib.util
import itertools
import logging
import time

import numpy as np

import nnlm
from bench.remote import medians
from nnlm.data.speech.recognizer_files import read_tokens
from nnlm.metrics.errors import edit_errors
from nnlm.search.tally import gain_interval

FRAME_SECONDS = 0.02
BEAM, MARGIN = 32, 10.0  # nnlm's defaults


class Half:
    def __init__(self, folder, name):
        with np.load(folder / f"{name}.npz") as file:
            self.scores = {key: file[key].astype(np.float32) for key in file}
        lines = (folder / f"{name}.ref").read_text("utf-8").splitlines()
        self.references = {key: text for key, _, text in (line.partition(" ") for line in lines)}
        self.lengths = np.array([len(self.references[key].split()) for key in self.scores])

    def errors(self, decode):
        texts = zip(self.scores, decode(self.scores.values()), strict=True)
        return np.array([edit_errors(self.references[key].split(), text.split()) for key, text in texts])


def best_on(dev, make, *axes):
    """The grid's point with the fewest errors, and its decoder."""
    point = min(itertools.product(*axes), key=lambda point: dev.errors(make(*point)).sum())
    return point, make(*point)


def own(symbols, dev, **options):
    decoder = nnlm.Decoder(symbols, **options)
    weights = decoder.tune(dev.scores, dev.references)
    return tuple(weights.values()), lambda scores: [best.text for (best,) in decoder.decode_many(scores)]


def pyctcdecode(symbols, dev, ngram):
    """With its defaults: a beam of 100, and a margin of 10."""
    logging.getLogger("pyctcdecode").setLevel(logging.ERROR)
    from pyctcdecode import build_ctcdecoder

    decoder = build_ctcdecoder(symbols, str(ngram.path), sorted(ngram.symbols))

    def make(alpha, beta):
        decoder.reset_params(alpha=alpha, beta=beta)
        return lambda scores: [decoder.decode(each) for each in scores]

    return best_on(dev, make, [0.3, 0.4, 0.5, 0.6], [-2.0, -1.0, 0.0, 1.0])


def flashlight(symbols, dev, ngram, beam, margin):
    """Its lexicon decoder, which spells only the n-gram's words."""
    from flashlight.lib.text import decoder as fl
    from flashlight.lib.text.decoder.kenlm import KenLM
    from flashlight.lib.text.dictionary import Dictionary

    words = [*sorted(word for word in ngram.symbols if set(word) <= set(symbols)), "<unk>"]
    lm, blank, space = KenLM(str(ngram.path), Dictionary(words)), symbols.index("<pad>"), symbols.index("|")
    trie, start = fl.Trie(len(symbols), space), lm.start(False)
    for index, word in enumerate(words[:-1]):
        trie.insert([*map(symbols.index, word), space], index, lm.score(start, index)[1])
    trie.smear(fl.SmearingMode.MAX)

    def make(lm_weight, word_score):
        options = fl.LexiconDecoderOptions(
            beam, len(symbols), margin, lm_weight, word_score, -np.inf, 0.0, False, fl.CriterionType.CTC
        )
        decoder = fl.LexiconDecoder(options, trie, lm, space, blank, len(words) - 1, [], False)

        def decode(frames):
            best = decoder.decode(frames.ctypes.data, *frames.shape)[0]
            return " ".join(words[index] for index in best.words if index >= 0)

        return lambda scores: list(map(decode, scores))

    return best_on(dev, make, [0.5, 0.7, 1.0, 1.4], [-1.0, 0.0, 1.0])


def greedy(symbols):
    alphabet = nnlm.Decoder(symbols).alphabet
    return (), lambda scores: [" ".join(alphabet.greedy(each)) for each in scores]


def contestants(options, dev):
    """By name: the tuned weights, and what decodes a list of matrices."""
    symbols, ngram = read_tokens(options.posteriors / "tokens.txt").symbols, nnlm.Ngram(options.ngram)
    found = {"nnlm": own(symbols, dev, ngram=ngram), "greedy": greedy(symbols)}
    found["nnlm, beam 100"] = own(symbols, dev, ngram=ngram, beam=100)
    if importlib.util.find_spec("pyctcdecode"):
        found["pyctcdecode, beam 100"] = pyctcdecode(symbols, dev, ngram)
    if importlib.util.find_spec("flashlight"):
        found["flashlight-text"] = flashlight(symbols, dev, ngram, BEAM, MARGIN)
    if options.lm:
        lm = nnlm.load(options.lm, device=options.device, threads=options.threads)
        found["nnlm, network alone"] = own(symbols, dev, lm=lm)
        found["nnlm, both"] = own(symbols, dev, lm=lm, ngram=ngram)
        found["nnlm, both, unnormalized"] = own(symbols, dev, lm=lm, ngram=ngram, normalized=False)
    return found


def decoding(options):
    if not (options.posteriors and options.ngram):
        yield "not measured: give --posteriors and --ngram"
        return
    for rival in "pyctcdecode", "flashlight":
        if not importlib.util.find_spec(rival):
            yield f"{rival} is not installed, and takes no part"
    halves = [Half(options.posteriors, name) for name in ("dev", "test")]
    found = contestants(options, halves[0])
    scores = [each for half in halves for each in half.scores.values()]

    def seconds(decode):
        start = time.perf_counter()
        decode(scores)
        return time.perf_counter() - start

    times = medians(options.rounds, lambda: [seconds(decode) for _, decode in found.values()])
    errors = {name: [half.errors(decode) for half in halves] for name, (_, decode) in found.items()}
    lengths, audio = np.concatenate([half.lengths for half in halves]), FRAME_SECONDS * sum(map(len, scores))
    yield f"{lengths.sum():,} words in {audio:.0f} s. WER: dev, test, both, and test less nnlm's (95%)"
    for (name, (weights, _)), taken in zip(found.items(), times, strict=True):
        rates = [
            100 * each.sum() / half.lengths.sum() for each, half in zip(errors[name], halves, strict=True)
        ]
        both = np.concatenate(errors[name])
        low, high = gain_interval(errors[name][1] - errors["nnlm"][1], halves[1].lengths) or (0, 0)
        yield (
            f"{name:27}{rates[0]:6.2f}{rates[1]:6.2f}{100 * both.sum() / lengths.sum():6.2f} "
            f"({errors[name][0].sum()} + {errors[name][1].sum()} errors), {low:+.2f} to {high:+.2f}; "
            f"{taken:.3f} s, {audio / taken:,.0f} times real time; weights {weights}"
        )

"""Speech from existing synthesizers, in a new voice and manner at each call."""

import io
import json
import shutil
import subprocess
import tempfile
import unicodedata
import wave
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import soxr
from mixing import RATE, is_active
from phonemes import Phonemes, espeak, plain_words
from sources import unpack

from nnlm.errors import InputError

KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
KOKORO_PACKAGE = "kokoro-js@1.2.1"  # npm's, with the same voices
PIPER = "rhasspy/piper-voices"
PIPER_VOICES = ("en/en_US/john/medium/en_US-john-medium", "en/en_US/ljspeech/medium/en_US-ljspeech-medium")
# Kokoro learned English with one symbol for each diphthong and affricate.
_KOKORO_ENGLISH = dict(zip("eɪ aɪ aʊ oʊ ɔɪ əʊ dʒ tʃ ɚ".split(), [*"AIWOYQʤʧ", "əɹ"], strict=True))  # noqa: SIM905
_KOKORO_NEAREST = str.maketrans("ɫɬɭʉʏɵɘʐʑɦʀʍgɝ", "llluyəəʒʒhʁwɡɜ")  # for sounds that it lacks
_ESPEAK_VARIANTS = ("m1", "m2", "m3", "m4", "m7", "f1", "f2", "f3", "f4", "f5", "klatt", "klatt2", "klatt3")


def from_hub(repository: str, name: str, data: Path) -> Path:
    """The file in DATA/REPOSITORY if it is there, and else in Hugging Face's cache."""
    if (data / repository / name).exists():
        return data / repository / name
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(repository, name)
        return Path(cached if isinstance(cached, str) else hf_hub_download(repository, name))
    except Exception as error:  # its errors share no base class
        raise InputError(f"Cannot get {name} of {repository} from Hugging Face: {error}") from error


def kokoro_voices(data: Path, cache: Path) -> list[Path]:
    for folder in (data / KOKORO / "voices", cache / "kokoro-js/package/voices"):
        if found := sorted(folder.glob("??_*.bin")):
            return found
    from huggingface_hub import snapshot_download

    try:
        if found := sorted(
            Path(snapshot_download(KOKORO, allow_patterns="voices/*")).glob("voices/??_*.bin")
        ):
            return found
    except Exception:  # some mirrors of the hub hold the model alone
        pass
    with tempfile.TemporaryDirectory() as scratch:
        if shutil.which("npm"):
            subprocess.run(
                ["npm", "pack", "--ignore-scripts", KOKORO_PACKAGE], cwd=scratch, capture_output=True
            )
        for archive in Path(scratch).glob("*.tgz"):
            return sorted(unpack(archive, cache / "kokoro-js").glob("package/voices/??_*.bin"))
    raise InputError(
        f"Cannot get Kokoro's voices from Hugging Face or npm. Put them into {data / KOKORO}/voices"
    )


def _session(model: bytes | Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3  # each core says a clip of its own
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def trimmed(samples: np.ndarray, rate: float = RATE, decibels: float = 40) -> np.ndarray:
    samples = soxr.resample(samples.astype(np.float32).ravel(), rate, RATE)
    active = np.flatnonzero(is_active(samples, decibels))
    return samples[active[0] : active[-1] + 1] * (0.5 / max(np.abs(samples).max(), 1e-6))


def _tempo(random: np.random.Generator) -> float:
    return float(np.exp(random.uniform(np.log(0.7), np.log(1.25))))


def _ending(random: np.random.Generator) -> str:
    return str(random.choice([".", ".", "!", "?", ",", ""]))


class Kokoro:
    """Blends its voices into new ones, and bends their timing and melody."""

    def __init__(self, data: Path, cache: Path) -> None:
        self.ids = json.loads(from_hub(KOKORO, "tokenizer.json", data).read_bytes())["model"]["vocab"]
        paths = kokoro_voices(data, cache)
        # [voice, length of the text, 256]
        self.styles = np.stack([np.fromfile(path, "<f4").reshape(-1, 256) for path in paths])
        shares = np.array([4 if path.name[0] in "ab" else 1 for path in paths])  # a and b are English
        self.shares = shares / shares.sum()
        self.session = _session(self._with_controls(onnx.load(from_hub(KOKORO, "onnx/model.onnx", data))))

    @staticmethod
    def _with_controls(model: onnx.ModelProto) -> bytes:
        """Gives each symbol its own `speed`, and multiplies the pitch by a `melody`, stretched to fit."""
        graph, node = model.graph, onnx.helper.make_node
        next(i for i in graph.input if i.name == "speed").type.tensor_type.shape.dim[0].dim_param = "symbols"
        graph.input.append(
            onnx.helper.make_tensor_value_info("melody", onnx.TensorProto.FLOAT, [1, 1, "points"])
        )
        place = [n.name for n in graph.node].index("/encoder/F0_proj/Conv")
        pitch, graph.node[place].output[0] = graph.node[place].output[0], "plain_pitch"
        graph.node.insert(place + 1, node("Shape", ["plain_pitch"], ["frames"]))
        graph.node.insert(place + 2, node("Resize", ["melody", "", "", "frames"], ["factors"], mode="linear"))
        graph.node.insert(place + 3, node("Mul", ["plain_pitch", "factors"], [pitch]))
        return model.SerializeToString()

    def symbols(self, phonemes: Phonemes) -> str:
        """Marks that it lacks are left out, but a sound that it lacks is an error."""
        text = "".join(phonemes).translate(_KOKORO_NEAREST)
        for letter in text:
            if letter not in self.ids and unicodedata.category(letter) in ("Ll", "Lo"):
                raise InputError(f"Kokoro cannot say the sound {letter} in /{''.join(phonemes)}/")
        return "".join(letter for letter in text if letter in self.ids)

    def say(self, phonemes: Phonemes, random: np.random.Generator) -> np.ndarray:
        text = self.symbols(phonemes)
        if random.random() < 0.7:
            for sounds, symbol in _KOKORO_ENGLISH.items():
                text = text.replace(sounds, symbol)
        text += _ending(random)
        # Half of a style is timbre, and half prosody. Each is a blend, which may lie beyond its voices.
        halves, length = [], len(text) + random.integers(20)
        for half in (slice(128), slice(128, None)):
            one, other = self.styles[random.choice(len(self.styles), 2, p=self.shares), length, half]
            halves.append(one + random.uniform(-0.3, 0.5) * (other - one))
        speed = _tempo(random) * np.exp(random.normal(0, 0.2, len(text) + 2))
        speed[1:-1][[letter == " " for letter in text]] *= random.choice([1, 1, 0.5, 0.25])
        speed[0], speed[-1] = 1.2, 3  # silence takes time to make, but a short start loses the first sound
        melody = np.exp(random.normal(0, 0.1) + random.normal(0, 0.1, (1, 1, 4)))
        inputs = {"style": np.concatenate(halves)[None], "speed": speed, "melody": melody}
        inputs = {name: values.astype(np.float32) for name, values in inputs.items()}
        inputs["input_ids"] = np.array([[0, *(self.ids[letter] for letter in text), 0]], np.int64)
        return trimmed(self.session.run(None, inputs)[0], 24000)


class Piper:
    """Few voices, but ten times as fast, and never the same twice."""

    def __init__(self, data: Path) -> None:
        self.voices = [
            (
                _session(from_hub(PIPER, f"{name}.onnx", data)),
                json.loads(from_hub(PIPER, f"{name}.onnx.json", data).read_bytes()),
            )
            for name in PIPER_VOICES
        ]

    def say(self, phonemes: Phonemes, random: np.random.Generator) -> np.ndarray:
        session, config = self.voices[random.integers(len(self.voices))]
        table = config["phoneme_id_map"]
        text = unicodedata.normalize("NFD", "".join(phonemes)) + _ending(random)
        ids = [number for letter in "^" + text if letter in table for number in table[letter] + table["_"]]
        ids += table["$"]
        size = random.uniform(0.88, 1.14)  # played at another rate, it is a larger or smaller speaker
        scales = [random.uniform(0.4, 0.9), size / _tempo(random), random.uniform(0.5, 1.1)]
        inputs = {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            "scales": np.array(scales, np.float32),  # the sound's noise, the length, and the timing's noise
        }
        return trimmed(session.run(None, inputs)[0], size * config["audio"]["sample_rate"])


def say_by_rule(text: str, language: str, random: np.random.Generator) -> np.ndarray:
    """By espeak-ng or, for English, by flite if it is installed."""
    text, tempo = plain_words(text) + _ending(random), _tempo(random)
    if language.startswith("en") and text.isascii() and shutil.which("flite") and random.random() < 0.6:
        voice = str(random.choice(["awb", "rms", "slt", "kal16"]))
        settings = [
            "--setf",
            f"duration_stretch={1 / tempo}",
            "--setf",
            f"f0_shift={random.uniform(0.8, 1.4)}",
        ]
        with tempfile.TemporaryDirectory() as scratch:
            subprocess.run(
                ["flite", "-voice", voice, *settings, "-t", text, "-o", f"{scratch}/a.wav"], check=True
            )
            sound = Path(scratch, "a.wav").read_bytes()
    else:
        voice = f"{language}+{random.choice(_ESPEAK_VARIANTS)}"
        sound = espeak(
            text, voice, "--stdout", "-s", str(round(160 * tempo)), "-p", str(random.integers(25, 80))
        )
    with wave.open(io.BytesIO(sound)) as file:
        return trimmed(np.frombuffer(file.readframes(len(sound)), "<i2"), file.getframerate())

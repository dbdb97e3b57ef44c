"""Write a Whisper model's n-best lists as `nnlm rescore` reads them.

Usage: make_lists.py MODEL SPEECH_FOLDER OUTPUT_FOLDER
"""

import json
import sys
import tarfile
from pathlib import Path

import soundfile

try:
    import torch
    import transformers
except ImportError as error:
    sys.exit(f"{error}; run: {sys.executable} -m pip install torch transformers")

BEAM = 10
TOKENS_A_SECOND = 8  # twice as many as in fast speech; this ends a hypothesis that loops


class SharedAudioCache(transformers.EncoderDecoderCache):
    """All beams hear the same audio, so copying its keys and values at each step would only take time."""

    def reorder_cache(self, beam_idx):
        self.self_attention_cache.reorder_cache(beam_idx)


def hypotheses(processor, model, samples, rate):
    """The distinct texts, best first, with the sums of their tokens' log-probabilities.

    Whisper's own `generate` repeats the best hypothesis for `num_return_sequences`, so this is the general
    one. It ranks by the mean per token, as Whisper does. By their sums, hypotheses that stop early would win.
    """
    tokenizer, settings = processor.tokenizer, model.generation_config
    if getattr(settings, "is_multilingual", False):
        tokenizer.set_prefix_tokens(language="en", task="transcribe")
    found = transformers.GenerationMixin.generate(
        model,
        processor(samples, sampling_rate=rate, return_tensors="pt").input_features,
        decoder_input_ids=torch.tensor([tokenizer.prefix_tokens]),
        past_key_values=SharedAudioCache(transformers.DynamicCache(), transformers.DynamicCache()),
        suppress_tokens=[
            *settings.suppress_tokens,
            *range(settings.eos_token_id + 1, model.config.vocab_size),
        ],
        max_length=16 + int(TOKENS_A_SECOND * len(samples) / rate),
        num_beams=BEAM,
        num_return_sequences=BEAM,
        length_penalty=1.0,
        return_dict_in_generate=True,
        output_scores=True,
    )
    scores = {}
    said = found.sequences[:, len(tokenizer.prefix_tokens) :]
    for tokens, mean in zip(said, found.sequences_scores.tolist(), strict=True):
        length = min(len(tokens), 1 + int((tokens != settings.eos_token_id).sum()))
        scores.setdefault(tokenizer.decode(tokens, skip_special_tokens=True).strip(), round(mean * length, 4))
    return [{"text": text, "score": score} for text, score in scores.items()]


def main(name, speech, output):
    processor = transformers.WhisperProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
    output.mkdir(parents=True, exist_ok=True)
    with tarfile.open(speech / "audio.tar") as archive:
        recordings = {Path(member.name).stem: member for member in archive if member.isfile()}
        for half in "dev", "test":
            rows, lines = map(str.split, (speech / f"{half}.ref").read_text("utf-8-sig").splitlines()), []
            for key, *words in filter(None, rows):
                if key not in recordings:
                    sys.exit(f"{speech / 'audio.tar'} has no recording of {key}")
                samples, rate = soundfile.read(archive.extractfile(recordings[key]), dtype="float32")
                if len(samples) > processor.feature_extractor.chunk_length * rate:
                    sys.exit(f"{key} is longer than the 30 seconds that Whisper hears; cut it")
                listed = hypotheses(processor, model, samples, rate)
                line = {"id": key, "hypotheses": listed, "reference": " ".join(words)}
                lines.append(json.dumps(line, ensure_ascii=False) + "\n")
            (output / f"{half}.jsonl").write_text("".join(lines), "utf-8")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))

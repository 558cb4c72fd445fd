"""Whisper with 5 beams, beside transformers and CTranslate2: python benchmarks/speech.py AUDIO.wav

The file is 16-bit mono at 16 kHz, and its first 30 seconds are transcribed.
"""

from __future__ import annotations

import argparse
import copy
import tempfile
import wave
from functools import partial

import numpy
import torch
from race import machine, race, show
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from ragged_compile import hf

BEAMS, RATE = 5, 16_000
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("audio")
    parser.add_argument("--model", default="openai/whisper-tiny")
    arguments = parser.parse_args()
    import ctranslate2

    with wave.open(arguments.audio) as sound:
        if sound.getparams()[:3] != (1, 2, RATE):
            raise SystemExit(f"{arguments.audio} is not 16-bit mono at {RATE} Hz")
        samples = numpy.frombuffer(sound.readframes(30 * RATE), "<i2") / 32768
    processor = WhisperProcessor.from_pretrained(arguments.model)
    features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
    stock = WhisperForConditionalGeneration.from_pretrained(arguments.model, dtype=torch.float32)
    models = {
        "transformers": stock,
        "ragged": hf.accelerate(copy.deepcopy(stock), freeze=True),
        "ragged, int8": hf.accelerate(copy.deepcopy(stock), freeze=True, precision="int8"),
    }
    settings = {"num_beams": BEAMS, "language": "en", "task": "transcribe"}
    runs = {name: partial(model.generate, features, **settings) for name, model in models.items()}
    given = ctranslate2.StorageView.from_array(features.numpy())
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(arguments.model).convert(folder, force=True)
        for dtype in ("float32", "int8"):
            peer = ctranslate2.models.Whisper(
                folder, compute_type=dtype, intra_threads=torch.get_num_threads()
            )
            runs[f"ctranslate2, {dtype}"] = partial(peer.generate, given, [PROMPT], beam_size=BEAMS)
    print(machine())
    for name, run in runs.items():
        first = run()[0]
        print(f"{name}: {len(first if name in models else first.sequences_ids[0])} tokens")
    unchecked = tuple(name for name in runs if "," in name)
    show("one recording", race(runs, rounds=3, unchecked=unchecked), "transformers")


if __name__ == "__main__":
    main()

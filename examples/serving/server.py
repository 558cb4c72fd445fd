"""Serve an encoder and a chat model on loopback: python examples/serving/server.py [--port N]

It needs `pip install fastapi uvicorn`. Each request runs in a thread of the server's pool, and
those that overlap are merged.
"""

import argparse
import asyncio
import threading
from typing import Annotated, Any

import torch
import uvicorn
from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

from ragged_compile import hf
from ragged_compile.testing import GraphLog, record_graphs

ENCODER, CHAT = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_BEAMS = 4

Text = Annotated[str, Field(max_length=4000)]


class Texts(BaseModel):
    texts: list[Text] = Field(min_length=1, max_length=256)


class Question(BaseModel):
    text: Text
    tokens: int = Field(32, ge=1, le=256)
    beams: int = Field(1, ge=1, le=MOST_BEAMS)


class Models:
    def __init__(self) -> None:
        self.encoder = SentenceTransformer(ENCODER, device="cpu")
        self.tokenizer = AutoTokenizer.from_pretrained(CHAT)
        self.chat_model = AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.float32)

    def accelerate(self) -> None:
        hf.warm_up(hf.accelerate(self.encoder, freeze=True))
        hf.accelerate(self.chat_model, freeze=True, prefix_cache_tokens=1024)
        for beams in (1, MOST_BEAMS):
            hf.warm_up(self.chat_model, num_beams=beams)

    def embed(self, request: Texts) -> list[list[float]]:
        return self.encoder.encode(request.texts).tolist()

    def chat(self, request: Question, is_cancelled: threading.Event) -> str:
        messages = [{"role": "user", "content": request.text}]
        prompt = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        (tokens,) = self.chat_model.generate(
            **prompt,
            max_new_tokens=request.tokens,
            num_beams=request.beams,
            do_sample=False,
            stopping_criteria=[lambda *_: is_cancelled.is_set()],
        )
        reply = tokens[prompt["input_ids"].shape[1] :]
        return self.tokenizer.decode(reply, skip_special_tokens=True)


def make_app(models: Models, since_warm_up: GraphLog) -> FastAPI:
    app = FastAPI()
    app.post("/embed")(models.embed)

    @app.post("/chat")
    async def chat(question: Question, connection: Request) -> str:
        is_cancelled = threading.Event()
        # The next message is that the client has gone, which ends the search at its next step.
        leaving = asyncio.ensure_future(connection.receive())
        leaving.add_done_callback(lambda _: is_cancelled.set())
        try:
            return await run_in_threadpool(models.chat, question, is_cancelled)
        finally:
            leaving.cancel()

    @app.get("/status")
    async def status() -> dict[str, Any]:
        ready = bool(hf.status(models.encoder) and hf.status(models.chat_model))
        return {"ready": ready, "compiles": list(map(str, since_warm_up.compilations))}

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    port = parser.parse_args().port
    models = Models()
    models.accelerate()
    with record_graphs() as log:
        uvicorn.run(make_app(models, log), host="127.0.0.1", port=port, log_level="warning")


if __name__ == "__main__":
    main()

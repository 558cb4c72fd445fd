"""Keep server.py busy, kill it halfway, and restart it: python examples/serving/soak.py

Some clients hang up early. Every answer is compared with that of the stock models. The run fails on
a wrong one, on a compile after the warm-up, or if the server's memory grows. It needs
`pip install httpx psutil` too.
"""

import argparse
import os
import random
import socket
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import numpy as np
import psutil
from server import MOST_BEAMS, Models, Question, Texts

HERE = Path(__file__).parent
CLIENTS = 64
PATIENCE_SECONDS = 120
CANCELLED_SHARE = 0.1
# From the second quarter of a server's time under load to the last.
MOST_GROWTH = 0.03


class Case(NamedTuple):
    kind: str
    path: str
    request: Texts | Question
    expected: Any

    def accepts(self, answer: Any) -> bool:
        if isinstance(self.expected, str):
            return answer == self.expected
        return np.allclose(answer, self.expected, rtol=0, atol=1e-4)


def make_cases() -> list[Case]:
    stock, chooser, cases = Models(), random.Random(0), []
    sentences = (HERE.parent / "sentences.txt").read_text().splitlines()

    def text(most: int) -> str:
        return " ".join(chooser.sample(sentences, chooser.randint(1, most)))

    for kind, counts in (("One text", [1] * 40), ("2 to 32 texts", range(2, 33, 2))):
        for count in counts:
            texts = Texts(texts=[text(2) for _ in range(count)])
            cases.append(Case(kind, "/embed", texts, stock.embed(texts)))
    for kind, beams, count in (("Greedy chat", 1, 8), ("Chat with beams", MOST_BEAMS, 3)):
        for _ in range(count):
            question = Question(text=text(4), tokens=chooser.randint(8, 24), beams=beams)
            cases.append(Case(kind, "/chat", question, stock.chat(question, threading.Event())))
    return cases


class Clients:
    def __init__(self, url: str, cases: list[Case]) -> None:
        self.url, self.cases = url, cases
        self.seconds: defaultdict[str, list[float]] = defaultdict(list)
        self.faults: list[str] = []
        self.cancelled: list[str] = []
        self.is_up, self.is_over = threading.Event(), threading.Event()

    def run(self, seed: int) -> None:
        chooser = random.Random(seed)
        with httpx.Client(base_url=self.url, trust_env=False) as client:
            while not self.is_over.is_set():
                if self.is_up.wait(timeout=0.1):
                    is_cancelled = chooser.random() < CANCELLED_SHARE
                    patience = chooser.uniform(0.01, 1) if is_cancelled else PATIENCE_SECONDS
                    self._ask(client, chooser.choice(self.cases), patience)

    def _ask(self, client: httpx.Client, case: Case, patience: float) -> None:
        start = time.perf_counter()
        try:
            response = client.post(case.path, json=case.request.model_dump(), timeout=patience)
        except httpx.TransportError as error:
            if isinstance(error, httpx.TimeoutException) and patience < PATIENCE_SECONDS:
                self.cancelled.append(case.kind)
            elif self.is_up.is_set():
                self.faults.append(f"{case.kind}: {error!r}")
            return
        self.seconds[case.kind].append(time.perf_counter() - start)
        if not (response.is_success and case.accepts(response.json())):
            self.faults.append(f"{case.request!r} got {response.text[:200]}")


def status(url: str) -> dict[str, Any]:
    return httpx.get(f"{url}/status", timeout=60, trust_env=False).json()


@contextmanager
def running_server(port: int, url: str) -> Iterator[psutil.Process]:
    """It ends by SIGKILL, with requests under way."""
    start = time.perf_counter()
    command = [sys.executable, str(HERE / "server.py"), f"--port={port}"]
    # As docs/deployment.md advises. Freed memory in glibc's other arenas would look like growth.
    with subprocess.Popen(command, env={"MALLOC_ARENA_MAX": "1", **os.environ}) as server:
        try:
            while not _is_ready(url):
                if server.poll() is not None:
                    sys.exit("The server did not start.")
                time.sleep(0.2)
            print(f"The server was ready after {time.perf_counter() - start:.0f} s.", flush=True)
            yield psutil.Process(server.pid)
        finally:
            server.kill()


def _is_ready(url: str) -> bool:
    try:
        return status(url)["ready"]
    except httpx.ConnectError:
        return False


def watch(server: psutil.Process, clients: Clients, seconds: float) -> None:
    clients.is_up.set()
    megabytes = []
    for _ in range(100):
        time.sleep(seconds / 100)
        megabytes.append(server.memory_info().rss / 2**20)
    compiles = status(clients.url)["compiles"]
    clients.is_up.clear()
    early, late = np.median(megabytes[25:50]), np.median(megabytes[75:])
    print(f"It went from {early:.0f} to {late:.0f} MiB, with {len(compiles)} compiles.", flush=True)
    clients.faults += [f"The server compiled after its warm-up: {cause}" for cause in compiles]
    if late > early * (1 + MOST_GROWTH):
        clients.faults.append(f"The server's memory grew from {early:.0f} to {late:.0f} MiB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="the time under load")
    minutes = parser.parse_args().minutes
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    clients = Clients(f"http://127.0.0.1:{port}", make_cases())
    with ThreadPoolExecutor(CLIENTS) as pool:
        running = [pool.submit(clients.run, seed) for seed in range(CLIENTS)]
        try:
            for _ in ("before the kill", "after it"):
                with running_server(port, clients.url) as server:
                    watch(server, clients, minutes * 60 / 2)
        finally:
            clients.is_over.set()
    for client in running:
        client.result()

    print("| Request | Answers a second | Median, ms | 99th percentile, ms |\n|---|---|---|---|")
    for kind, seconds in sorted(clients.seconds.items()):
        median, slow = np.percentile(seconds, [50, 99]) * 1000
        print(f"| {kind} | {len(seconds) / minutes / 60:.1f} | {median:,.0f} | {slow:,.0f} |")
    print(f"{len(clients.cancelled):,} requests were cancelled.")
    if clients.faults:
        sys.exit("\n".join([f"{len(clients.faults)} faults:", *clients.faults[:20]]))
    print("Every answer was right.")


if __name__ == "__main__":
    main()

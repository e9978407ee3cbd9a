"""Thousands of mixed requests on a tiny model, a tenth of them bad or abandoned. It times nothing.

It reports the server's memory as they go, what it holds at the end, and whether each good answer
equals the one that the same request gets alone. The cache is small, so requests are preempted.
"""

import argparse
import collections
import contextlib
import json
import random
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import rig

from moe_jax.cli.arguments import positive

Json = dict[str, Any]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PREFIXES = ["", "", "A shared opening that fills more than a page of the cache, and so is reused. "]
WORDS = ["red", "fox", "caf\u00e9", "\u732b", "jumps", "over", "the", "<|end|>", "\n"]
BAD_FIELDS = [
    {"temperature": -1},
    {"n": 1000},
    {"max_tokens": 10**6},
    {"frobnicate": 1},
    {"regex": "("},
    {"logit_bias": {"99999": 1}},
    {"model": "another"},
    {"stream": "yes"},
]


class Case(NamedTuple):
    kind: str  # "good", "bad" or "abandoned"
    path: str
    body: Json


def case_of(number: int) -> Case:
    """No two are alike, so a cache without a bound would grow."""
    rng = random.Random(number)

    def text() -> str:
        return rng.choice(PREFIXES) + " ".join(rng.choices(WORDS, k=rng.randint(1, 12)))

    schema = {"type": "object", "properties": {"k": {"enum": [number, "b"]}}, "required": ["k"]}
    schema["additionalProperties"] = False
    body: Json = {"max_tokens": rng.randint(1, 16), "seed": number, "stream": rng.random() < 0.5}
    body |= rng.choice([{"temperature": 0}, {}, {"top_p": 0.8, "top_k": 20}, {"min_p": 0.3}])
    body |= rng.choice([{}, {}, {"n": 3}, {"stop": ["a", "e"]}, {"stop": "a", "min_tokens": 1}])
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": {"70": 3}}
    body |= rng.choice([{}, {}, penalties])
    if (path := rng.choice([CHAT, COMPLETIONS])) == CHAT:
        body["messages"] = [{"role": "user", "content": text()}]
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        extras = [
            {"logprobs": True, "top_logprobs": 2},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
            {"tools": tools},
            {"tools": tools, "tool_choice": tools[0], "max_tokens": 64},
            {"chat_template_kwargs": {"thinking": True}},
        ]
    else:
        ids = [rng.randrange(262) for _ in range(rng.randint(1, 100))]
        body["prompt"] = rng.choice([text(), [text(), text()], ids, [ids, ids[:70]]])
        extras = [{"logprobs": 0}, {"echo": True, "logprobs": 1}, {"regex": f"[a-c]+{number}"}]
    body |= rng.choice([{}, {}, *extras])
    if number % 20 == 7:
        return Case("bad", path, body | rng.choice(BAD_FIELDS))
    if number % 20 == 17:
        return Case("abandoned", path, body | {"max_tokens": 300, "stop_at_eos": False})
    return Case("good", path, body)


def answer(client: httpx.Client, case: Case) -> Json:
    """The same whether it was streamed or not, without the ids and the cached tokens."""
    body = case.body | {"stream_options": {"include_usage": True}}
    with client.stream("POST", case.path, json=body) as response:
        if response.status_code != 200:
            return {"status": response.status_code} | json.loads(response.read())
        pieces = list(rig.events(response)) if body["stream"] else [json.loads(response.read())]
    whole: Json = {}
    for piece in pieces:
        for choice in piece.get("choices", []):
            said = choice.pop("message", None) or choice.pop("delta", {})
            scores = {f"logprobs {k}": v for k, v in (choice.pop("logprobs") or {}).items()}
            calls = [call["function"] for call in said.get("tool_calls", [])]
            fields = said | scores | choice | {"tool_calls": calls}
            for name, value in fields.items():
                if value and name != "index":
                    key = f"{choice['index']} {name}"
                    whole[key] = whole[key] + value if key in whole else value
    return whole | {"error": pieces[-1].get("error")} | _counts(pieces[-1].get("usage") or {})


def _counts(usage: Json) -> Json:
    return {name: usage.get(name) for name in ("prompt_tokens", "completion_tokens")}


def abandon(url: httpx.URL, case: Case, number: int) -> None:
    """Leaves inside the body, right after it, or once the answer has had time to start."""
    body = json.dumps(case.body).encode()
    head = f"POST {case.path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    message = f"{head}content-length: {len(body)}\r\n\r\n".encode() + body
    with socket.create_connection((url.host, url.port), timeout=0.2) as connection:
        connection.sendall(message[:-5] if number % 3 == 0 else message)
        with contextlib.suppress(TimeoutError):
            while number % 3 == 2 and b"data:" not in (connection.recv(4096) or b"data:"):
                pass


def run(client: httpx.Client, count: int, clients: int) -> Json:
    def send(number: int) -> Json | None:
        case = cases[number]
        if case.kind == "abandoned":
            return abandon(client.base_url, case, number)
        return answer(client, case)

    cases, answers, memory = list(map(case_of, range(count))), [], []
    with ThreadPoolExecutor(clients) as threads:
        for number, found in enumerate(threads.map(send, range(count)), 1):
            answers.append(found)
            if number % max(count // 10, 1) == 0:
                resident = rig.metrics(client).get("process_resident_memory_bytes", 0)
                memory.append(round(resident / 1e6, 1))
    for _ in range(100):  # The last disconnects take effect after a step.
        after = rig.metrics(client)
        if not after["moe_jax_running"] + after["moe_jax_waiting"]:
            break
        time.sleep(0.02)

    wrong = []
    for number, (case, found) in enumerate(zip(cases, answers, strict=True)):
        if case.kind == "good":
            alone = answer(client, case._replace(body=case.body | {"stream": False}))
            differing = {k for k in found | alone if found.get(k) != alone.get(k)}
            if differing or alone["error"]:
                wrong.append((number, alone["error"] or sorted(differing)))
        elif case.kind == "bad" and not (
            found.get("status") in (400, 404) and found["error"]["param"]
        ):
            wrong.append((number, found))
    held = {name: after[f"moe_jax_{name}"] for name in ("pages_in_use", "running", "waiting")}
    totals = ("preemptions", "cached_tokens", "generated_tokens", "accepted_tokens")
    return {
        "requests": dict(collections.Counter(case.kind for case in cases)),
        "resident MB after each tenth": memory,
        "totals": {name: after[f"moe_jax_{name}_total"] for name in totals},
        "held at the end": held,
        "wrong answers": wrong,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=positive, default=5000)
    parser.add_argument("--clients", type=positive, default=24)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = rig.write_tiny_model(Path(folder) / "tiny")
        with (
            rig.moe_jax_serve("--model", model, "--cache-tokens", 1024) as server,
            httpx.Client(base_url=server.url, timeout=120) as client,
        ):
            report = run(client, args.requests, args.clients)
            lines = server.log.read_text().splitlines()
            report["errors in the log"] = [line for line in lines if " ERROR " in line]
    for name, value in report.items():
        print(f"{name}: {value}")
    faults = (
        report["wrong answers"],
        report["errors in the log"],
        *report["held at the end"].values(),
    )
    return int(any(faults))


if __name__ == "__main__":
    sys.exit(main())

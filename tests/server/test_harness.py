"""lm-evaluation-harness against the server, offline. It lives in an environment of its own."""

import json
import os
import shutil
import subprocess

import jax
import numpy as np
import pytest

from tests.models.helpers import forward

LM_EVAL = os.environ.get("MOE_JAX_TEST_LM_EVAL") or shutil.which("lm_eval")
pytestmark = [
    pytest.mark.harness,
    pytest.mark.slow,
    pytest.mark.skipif(not LM_EVAL, reason="no lm_eval on the path or in MOE_JAX_TEST_LM_EVAL"),
]
OPENING = "All these questions share several pages. "
QUESTIONS = [
    {"question": OPENING + "The sky is", "choices": [" blue", " caf\u00e9 au lait"], "answer": 0},
    {"question": OPENING + "Count:", "choices": [":", " one two", "::"], "answer": 1},
]
TASKS = {
    "pick": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 5},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def run_harness(url, tokenizer, work):
    """Each task's logged samples."""
    (data := work / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    for name, task in TASKS.items():
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
        fields = {"test_split": "test", "doc_to_text": "question", "doc_to_target": "answer"}
        (work / f"{name}.yaml").write_text(json.dumps({"task": name} | source | fields | task))
    model = f"model=org/tiny,base_url={url},tokenizer={tokenizer},tokenizer_backend=huggingface"
    flags = ["--model=local-completions", f"--model_args={model}", "--batch_size=3"]
    flags += [f"--include_path={work}", f"--tasks={','.join(TASKS)}"]
    flags += ["--log_samples", f"--output_path={work}"]
    offline = {"HF_HOME": str(work), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    subprocess.run([LM_EVAL, *flags], env=os.environ | offline, cwd=work, check=True)
    logs = {name: next(work.rglob(f"samples_{name}_*")).read_bytes() for name in TASKS}
    return {name: list(map(json.loads, log.splitlines())) for name, log in logs.items()}


def test_the_harness_gets_the_models_own_scores(
    server, engine, new_engine, model, folder, tmp_path
):
    samples = run_harness(server.http.base_url.join("/v1/completions"), folder, tmp_path)
    assert len(samples["pick"]) == len(samples["write"]) == len(QUESTIONS)
    greedy = []
    for sample in samples["pick"]:
        question = sample["doc"]["question"]
        for choice, found in zip(sample["doc"]["choices"], sample["filtered_resps"], strict=True):
            tokens, start = engine.encode(question + choice), len(engine.encode(question))
            rows = np.asarray(jax.nn.log_softmax(forward(model, np.resize(tokens, (1, 80)))))[0]
            rows, targets = rows[start - 1 : len(tokens) - 1], tokens[start:]
            assert float(found[0]) == pytest.approx(rows[range(len(rows)), targets].sum(), abs=1e-4)
            greedy.append(rows.argmax(-1).tolist() == targets)
            assert str(found[1]) == str(greedy[-1])
    assert set(greedy) == {False, True}
    for sample in samples["write"]:
        [wanted] = new_engine().generate([sample["doc"]["question"]], max_tokens=5, stop="\n")
        assert sample["filtered_resps"] == [wanted.text]

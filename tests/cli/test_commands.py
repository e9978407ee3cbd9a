"""`generate --input`, `chat`, `info` and `perplexity`."""

import io
import json
from unittest import mock

import jax
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.cli import main
from moe_jax.models import memory
from moe_jax.models.evaluation import Scores
from tests.models.helpers import CHECKPOINTS, add_tokenizer, copy_of, forward, loaded


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return add_tokenizer(copy_of("granitemoe", tmp_path_factory.mktemp("commands")))


@pytest.fixture(scope="module")
def model(folder):
    return mj.load(folder, num_layers=1)


def run(command, folder, *arguments):
    return main([command, *arguments, "--model", str(folder), "--quantize=none", "--layers=1"])


def prompts_file(tmp_path, *lines):
    path = tmp_path / "prompts.jsonl"
    path.write_text("\r\n\r\n".join(map(json.dumps, lines)), encoding="utf-8-sig")
    return str(path)


def test_a_file_is_answered_in_its_order_with_each_lines_settings(folder, model, tmp_path, capsys):
    chat = [{"role": "user", "content": "b"}]
    lines = [{"prompt": "é", "id": "й"}, {"messages": chat, "max_tokens": 2, "seed": 9}, "é"]
    lines.append({"prompt": [3, 4], "top_k": 1})
    flags = ["--max-tokens=5", "--temperature=3", "--seed=1", "--batch=2"]
    assert run("generate", folder, "--input", prompts_file(tmp_path, *lines), *flags) == 0
    out, err = capsys.readouterr()

    engine = mj.Engine(model, max_batch=2)
    prompts = [engine.encode_chat("é"), engine.encode_chat(chat), engine.encode_chat("é"), [3, 4]]
    wanted = engine.generate(
        prompts, max_tokens=[5, 2, 5, 5], temperature=[3, 3, 3, 0], seed=[1, 9, 3, 4]
    )
    records = [json.loads(line) for line in out.splitlines()]
    answers = [(r["index"], r["tokens"], r["text"], r["finish_reason"]) for r in records]
    assert answers == [(i, c.tokens, c.text, c.finish_reason) for i, c in enumerate(wanted)]
    assert '"id": "й"' in out
    assert "unread: id" in err
    assert "4/4" in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"prompt": [999]}, "token id 999"),
        ({"prompt": "a" * 700}, "640"),
        ({"prompt": "a", "text": "b"}, 'the answer has a field "text" too'),
        ({"prompt": "a", "index": 4}, 'the answer has a field "index" too'),
        ({"prompt": "a", "top_p": "high"}, "top_p must be"),
        ({"prompt": "a", "max_tokens": 10**9}, "exceeds the model's context"),
    ],
)
def test_a_bad_line_is_named_before_any_is_answered(line, message, folder, tmp_path, capsys):
    path = prompts_file(tmp_path, "a", line)
    assert run("generate", folder, "--input", path, "--max-tokens=2") == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert "prompts.jsonl, line 3: " in err
    assert message in err


def test_chat_remembers_until_it_is_reset(folder, model, monkeypatch, capsys):
    too_long = "a" * model.config.max_length
    monkeypatch.setattr("sys.stdin", io.StringIO(f"a\r\n\n{too_long}\nb\n/reset\nb\n/exit\nc\n"))
    flags = ["--max-tokens=6", "--temperature=3", "--seed=1", "--system=s"]
    assert run("chat", folder, *flags) == 1
    out, err = capsys.readouterr()
    engine = mj.Engine(model, max_batch=1)

    def answer(*turns):
        roles = ["system", "user", "assistant", "user"]
        turns = [{"role": r, "content": c} for r, c in zip(roles, ["s", *turns], strict=False)]
        prompt = engine.encode_chat(turns)
        return engine.generate([prompt], max_tokens=6, temperature=3, seed=1)[0].text

    wanted = [answer("a"), answer("a", answer("a"), "b"), answer("b")]
    assert out.splitlines() == wanted
    assert wanted[1] != wanted[2]
    assert err.count("not sent") == 1


@pytest.mark.parametrize(("is_terminal", "status", "reads"), [(True, 0, 2), (False, 130, 1)])
def test_ctrl_c_between_answers_ends_only_a_piped_chat(is_terminal, status, reads, folder):
    with (
        mock.patch("sys.stdin", isatty=lambda: is_terminal),
        mock.patch("builtins.input", side_effect=[KeyboardInterrupt, EOFError]) as read,
    ):
        assert run("chat", folder) == status
    assert read.call_count == reads


def test_perplexity_and_kl_are_those_of_the_windows(folder, model, tmp_path, capsys):
    text = "the quick brown fox jumps"
    (tmp_path / "text").write_text(text, encoding="utf-8-sig")
    flags = ["--model", str(folder), "--layers=1", "--window=16", "--json"]
    assert main(["perplexity", str(tmp_path / "text"), *flags]) == 0
    scores = json.loads(capsys.readouterr().out)

    tokens = np.array(mj.Engine(model).encode(text))
    windows = np.pad(tokens, (0, 32 - len(tokens)), constant_values=5).reshape(2, 16)
    exact, rough = (
        np.asarray(jax.nn.log_softmax(forward(m, windows))).reshape(32, -1)[: len(tokens)]
        for m in (model, mj.load(folder, num_layers=1, quantize="int8"))
    )
    asked = np.delete(np.arange(len(tokens) - 1), 15)  # Nothing predicts a window's first token.
    wanted = {
        "tokens": 26,
        "perplexity": np.exp(-rough[asked, tokens[asked + 1]].mean()),
        "reference_perplexity": np.exp(-exact[asked, tokens[asked + 1]].mean()),
        "mean_kl": np.mean(np.sum(np.exp(exact) * (exact - rough), axis=-1)),
        "same_top_token": np.mean(exact.argmax(-1) == rough.argmax(-1)),
    }
    assert scores == pytest.approx(wanted, rel=1e-3)


@pytest.mark.parametrize("count", [2, 9, 40])
def test_perplexity_reads_only_as_far_as_its_tokens(count, folder, model, pipe, monkeypatch):
    text = "é жук\r\n世界 " * 50
    pipe(text.encode("utf-8-sig") + b"\xff")
    monkeypatch.setattr("moe_jax.cli.text_files._FIRST_PREFIX_BYTES", 2)
    with mock.patch("moe_jax.models.evaluation.evaluate", return_value=Scores(0, 0)) as evaluate:
        assert run("perplexity", folder, "-", f"--tokens={count}", "--no-kl") == 0
    wanted = mj.Engine(model).encode(text.replace("\r", ""))[:count]
    assert list(evaluate.call_args.args[1].iterable) == [wanted]


def test_running_out_of_memory_gives_one_line(capsys):
    with mock.patch("pathlib.Path.read_bytes", side_effect=MemoryError):
        assert main(["perplexity", "huge.txt"]) == 1
    assert capsys.readouterr().err == "moe-jax: error: out of memory.\n"


def test_info_gives_the_memory_that_is_then_taken_and_each_ops_implementation(capsys):
    flags = ["--quantize=int4", "--tokens=6400", "--quantize-cache=int8"]
    assert main(["info", str(CHECKPOINTS / "deepseek_v3"), *flags]) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    model = loaded("deepseek_v3", quantize="int4")
    taken = sum(
        a.nbytes for a in jax.tree.leaves((model, model.init_cache(100, 64, quantize="int8")))
    )
    assert memory.in_units(taken + memory.working_bytes(model)) in lines["total"]
    assert memory.in_units(taken - memory.weight_bytes(model)) in lines["cache,"]
    kernel = mj.explain(mj.route, np.zeros((1, 8), np.float32), 2)[0].implementation
    assert lines["route"].split()[1] == kernel
    assert {"moe_ffn", "mla_attention", "post_projection", "matmul"} <= lines.keys()


@pytest.fixture
def two_gigabytes(monkeypatch):
    monkeypatch.setattr("moe_jax.native.limits.free_bytes", lambda: 2 * 10**9)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the limit is the host's")
@pytest.mark.usefixtures("two_gigabytes")
def test_what_cannot_fit_is_refused_with_both_figures(model):
    # 15.7 billion weights in bfloat16, and 27 layers of 576 values for each of 2,048 tokens.
    figures = r"31\.4 GB for weights, .* and 63\.7 MB for a cache .* 2\.0 GB is free"
    with pytest.raises(ValueError, match=figures):
        mj.load("deepseek-v2-lite", random_weights=True)
    with pytest.raises(ValueError, match=r"10,000,000 pages .* 2\.0 GB is free"):
        mj.Engine(model, num_pages=10**7).generate([[1]], max_tokens=1)

import json
import random

import numpy as np
import pytest

import autotune
from autotune import AutotuneWarning
from autotune.checkpoints.locate import locate
from tests.support import DATA, FAMILY_JOB, PROMPTS, SMALL, read_lines, write_checkpoint, write_lines

EXPECTED = json.loads((DATA / "requests.json").read_text())["scores"]


@pytest.fixture
def score(invoke, tmp_path):
    def run(model, rows, *flags):
        given = write_lines(tmp_path / "in.jsonl", rows)
        done = invoke(
            "score", model, given, "-o", tmp_path / "out", "--overwrite", "--memory", "64MiB", "--batch-size", 3, *flags
        )
        assert done.returncode == 0, done.stderr
        return read_lines(tmp_path / "out")

    return run


def test_scores_are_transformers_also_for_texts_that_start_alike(tiny, score):
    cases = [*EXPECTED, {name: values[:-100] for name, values in EXPECTED[1].items()}]
    *lines, one, empty = score(tiny, [*({"token_ids": c["token_ids"]} for c in cases), {"id": "x", "text": "a"}, ""])
    for line, case in zip(lines, cases, strict=True):
        assert line["token_ids"] == case["token_ids"]
        np.testing.assert_allclose(line["logprobs"], case["logprobs"], atol=1e-4)
    assert (one, "empty" in empty["error"]) == ({"index": 5, "id": "x", "token_ids": [3], "logprobs": []}, True)


@pytest.mark.parametrize("name", ["llama", "gemma2", "lfm2", "phi3"])
def test_a_choices_logprob_is_the_sum_of_its_scores(name, score, tmp_path):
    """With full attention, a window, recurrent state and LongRoPE."""
    folder, rng = write_checkpoint(tmp_path / name, name), random.Random(0)
    choices = list({"".join(rng.choices("ab", k=rng.randint(1, 4))): None for _ in range(12)})
    prompts, encode = [PROMPTS[1][:127], PROMPTS[0], PROMPTS[1][:140]], locate(folder).tokenizer().encode
    results = list(autotune.generate(folder, prompts, choices=choices, **FAMILY_JOB))
    lines = iter(score(folder, [{"token_ids": p + encode(choice)} for p in prompts for choice in choices]))
    for prompt, result in zip(prompts, results, strict=True):
        expected = {choice: sum(next(lines)["logprobs"][len(prompt) - 1 :]) for choice in choices}
        assert result.choice_logprobs == pytest.approx(expected, abs=1e-4)
        assert result.choice == result.text == max(expected, key=expected.get)


def test_choices_of_one_token_take_one_pass_over_the_prompt(tiny, invoke, tmp_path):
    rows = [{"prompt": "a b c"}, {"prompt": "d e", "choices": ["x", "y"]}, {"prompt": "f", "choices": None}]
    flags = ["--choices", "1,2,3", "--max-input-length", 24, "--max-output-length", 12, "--batch-size", 4, "--json"]
    summary = json.loads(invoke("run", tiny, write_lines(tmp_path / "in", rows), "-o", tmp_path / "out", *flags).stdout)
    assert (summary["prefill_tokens"], summary["scored_tokens"], summary["generated_tokens"]) == (9, 8, 0)
    assert ["".join(line["choice_logprobs"]) for line in read_lines(tmp_path / "out")] == ["123", "xy", "123"]


def test_choices_that_lack_a_space_are_warned_of(tiny):
    for prompt, choices in (("label:", ["yes", "no"]), ("label", ["yes", " no"])):
        with pytest.warns(AutotuneWarning, match="no space before them"):
            list(autotune.generate(tiny, [prompt], choices=choices, batch_size=4, **SMALL))


@pytest.mark.filterwarnings("ignore:.*gets an error as its result")
@pytest.mark.parametrize(("context", "length"), [(256, 254), (2048, 1100)])
def test_a_prompt_may_take_what_its_answer_leaves_of_the_context(context, length, invoke, tmp_path):
    model = write_checkpoint(tmp_path / "model", max_position_embeddings=context)
    prompt, choices = "a" * length, {"choices": ["b", "cd"]}
    rows = [{"prompt": prompt, **choices}, {"prompt": prompt, "max_tokens": 2}]
    too_long = [prompt, {"prompt": "a" * (context - 1), **choices}, {"prompt": "a" * (context - 1), "max_tokens": 2}]
    scored, short, *refused = autotune.generate(model, rows + too_long, batch_size=1)
    expected = list(autotune.generate(model, rows, batch_size=1, max_input_length=length, max_output_length=2))
    assert scored.choice_logprobs == pytest.approx(expected[0].choice_logprobs, abs=1e-5)
    assert (short.token_ids, len(short.token_ids)) == (expected[1].token_ids, 2)
    assert [f"the model's context of {context}" in each.error for each in refused] == [True] * 3
    for limited in autotune.generate(model, rows, batch_size=1, max_input_length=context // 2):
        assert f"raise --max-input-length from {context // 2}" in limited.error
    given = write_lines(tmp_path / "in.jsonl", [prompt]), "--choices", "b,cd", "--memory", "64MiB", "--json"
    planned = json.loads(invoke("plan", model, *given, "--device", "cpu").stdout)
    ran = json.loads(invoke("run", model, *given, "-o", tmp_path / "out").stdout)
    assert (ran["errors"], ran["max_input_length"]) == (0, planned["max_input_length"])
    assert read_lines(tmp_path / "out")[0]["choice"] == scored.choice

import json

import pyarrow
import pyarrow.parquet
import pytest

from autotune import AutotuneError
from autotune.batch import datasets
from autotune.batch.datasets import Dataset
from autotune.batch.requests import read_content

CHAT = [{"role": "user", "content": "é\u2028?"}, {"role": "assistant", "content": "b"}]
SHARE_GPT = [{"from": "Human", "value": "é\u2028?"}, {"from": "gpt", "value": "b"}]
LINES = json.dumps({"prompt": "a"}) + "\n" + json.dumps({"messages": CHAT}, ensure_ascii=False) + "\n"


def read(path, data=None, column=None):
    if data is not None:
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
    with Dataset(str(path), column) as dataset:
        return [read_content(request) for request in dataset]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", LINES),
        ("a.JSONL", "\ufeff\r\n" + LINES.replace("\n", "\r\n  \r\n")),
        ("a.txt", LINES.rstrip()),
        ("a", LINES.replace("prompt", "Prompt").replace("role", "ROLE").replace("user", "User")),
        ("a.jsonl", '"a"\n' + json.dumps({"conversations": SHARE_GPT, "prompt": None})),
        ("a.json", "\ufeff" + json.dumps([{"prompt": "a"}, {"conversation": CHAT}], indent=2)),
        ("a", json.dumps(["a", {"conversation": CHAT}])),
    ],
)
def test_files_as_people_save_them(name, text, tmp_path):
    assert read(tmp_path / name, text) == ["a", CHAT]


def test_plain_text_is_a_prompt_on_each_line(tmp_path):
    assert read(tmp_path / "a.txt", "\ufeff{braces} a\r\n\r\n [1] b \r\n") == ["{braces} a", " [1] b "]
    assert read(tmp_path / "b", "[INST] a\n") == ["[INST] a"]


def test_parquet_and_a_column_of_another_name(tmp_path):
    table = pyarrow.table({"Dialog": [CHAT, CHAT], "question": ["a", "b"], "ids": [[1], [2, 3]]})
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet")
    found = [read(path, column=column) for column in ("dialog", "question", "ids")]
    assert found == [[CHAT, CHAT], ["a", "b"], [[1], [2, 3]]]
    with pytest.raises(AutotuneError, match=r"row 1: .*only Dialog, question, ids; .*--column"):
        read(path)
    with pytest.raises(AutotuneError, match="truncated"):
        read(path, path.read_bytes()[:-20])


@pytest.mark.parametrize(
    ("name", "data", "said"),
    [
        ("a.jsonl", LINES + '\n{"prompt": "a\n', "a.jsonl, line 4: it is not valid JSON"),
        ("a.jsonl", LINES + "5\n", "line 3: it is not an object"),
        ("a.jsonl", LINES + '{"id": NaN}', "line 3: it is not valid JSON"),
        ("a.jsonl", LINES + '{"a":' * 10**5, "line 3: it is not valid JSON"),
        ("a.jsonl", '{"prompt": "a", "messages": []}', "line 1: there are both prompt and messages"),
        ("a.json", '[{"prompt": "a"}, {"prompt":', "item 2: it is not valid JSON"),
        ("a.txt", "a\nb\xe9\n".encode("latin-1"), "line 2: it is not UTF-8"),
        ("a.txt", "a\n".encode("utf-16"), "line 1: it is not UTF-8"),
        ("a.txt", "\n \n", "holds no requests"),
        ("a.json", "[]", "holds no requests"),
        ("a.csv", "prompt\na\n", "save it as JSONL"),
        ("missing.txt", None, "Cannot read"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_file_is_refused_with_the_place(name, data, said, tmp_path):
    with pytest.raises(AutotuneError, match=said):
        read(tmp_path / name, data)


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "MAX_LINE", 100)
    with pytest.raises(AutotuneError, match="line 2: it is over"):
        read(tmp_path / "a.txt", "a\n" + "b" * 200)

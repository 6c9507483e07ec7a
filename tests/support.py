"""Small real checkpoints, and the command in a real process."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from autotune import AutotuneWarning

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT / "tests" / "data"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAMILIES = sorted(path.stem for path in (DATA / "families").glob("*.json"))
VOCABULARY = 64
STEPS = 20
# One token, shorter and longer than the windows, across LongRoPE's switch, and over several prefill tiles.
PROMPTS = [np.random.RandomState(length).randint(3, VOCABULARY, length).tolist() for length in (5, 300, 1, 23, 40)]
FORMAT_PROMPT = PROMPTS[3]
CHARACTERS = "abcdefghijklmnopqrstuvwxyz0123456789 .,:!?\n<>|[]{}()+-*/=_'#@"
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
SMALL = {"max_input_length": 24, "max_output_length": 12, "memory": "64MiB"}
SMALL_FLAGS = ["--max-input-length", "24", "--max-output-length", "12", "--memory", "64MiB"]
FAMILY_JOB = {"max_input_length": 300, "max_output_length": STEPS, "top_logits": VOCABULARY, "batch_size": 3}
AS_USERS_RUN_IT = {"XLA_FLAGS": None, "OPENBLAS_NUM_THREADS": None}
# SmolLM2 takes long to compile, so the tests that run it share one shape.
SMOLLM_JOB = {"dtype": "float32", "max_input_length": 320, "max_output_length": 48, "max_batch_size": 6}
SMOLLM_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMOLLM_JOB.items()]
CHECKPOINTS = DATA / "checkpoints"
CASE = {"max_input_length": 16, "max_output_length": 4, "top_logits": VOCABULARY, "memory": "64MiB"}


def copy_case(name, folder):
    return shutil.copytree(CHECKPOINTS / name, folder / name)


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def random_tensors(shapes):
    """The same values for a name on every machine, so that only expected outputs need storing."""

    def tensor(name, shape):
        values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        return (1 + 0.2 * values if "norm" in name else 0.15 * values).astype(np.float32)

    return {name: tensor(name, shape) for name, shape in shapes.items()}


def family(name):
    return json.loads((DATA / "families" / f"{name}.json").read_text())


def write_checkpoint(folder, name="llama", **changes):
    stored = family(name)
    folder.mkdir(parents=True, exist_ok=True)
    vocabulary = {token: number for number, token in enumerate(["<unk>", "<s>", "</s>", *CHARACTERS])}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "version": "1.0",
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
        "added_tokens": [{"id": vocabulary[t], "content": t, "special": True, **plain} for t in ("<s>", "</s>")],
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "unk_token": "<unk>"},
    }
    files = {
        "config": stored["config"] | changes,
        "tokenizer": tokenizer,
        "tokenizer_config": {"chat_template": TEMPLATE},
    }
    for file, document in files.items():
        (folder / f"{file}.json").write_text(json.dumps(document))
    save_file(random_tensors(stored["shapes"]), folder / "model.safetensors")
    return folder


def logits_of(completion):
    """Each step's whole row of logits, from a run with `top_logits=VOCABULARY`."""
    order = np.argsort(completion.top_token_ids, axis=-1)
    return np.take_along_axis(np.array(completion.top_logits), order, axis=-1)


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def environment(**changes):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {k: str(v) for k, v in (os.environ | {"PYTHONPATH": paths} | changes).items() if v is not None}


def start(*args, env=None, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen([sys.executable, *map(str, args)], env=environment(**env or {}), **options)


def python(*args, env=None, **options):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, env=environment(**env or {}), capture_output=True, text=True, timeout=900, **options)


def command(*args, **options):
    return python("-m", "autotune", *args, **options)


def command_json(*args, **options):
    done = command(*args, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def assert_refused(done, code, *phrases):
    """One sentence, the contract's exit code, and no traceback."""
    errors = [line for line in done.stderr.splitlines() if line.lower().startswith("error:")]
    assert (done.returncode, len(errors), "Traceback" in done.stderr) == (code, 1, False), done.stderr
    assert "Unexpected" not in errors[0]
    for phrase in phrases:
        assert phrase in errors[0]


def own_warnings(caught):
    """The garbage collector can add a warning about anything at any time."""
    return [str(each.message) for each in caught if each.category is AutotuneWarning]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0

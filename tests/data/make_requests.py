"""Write requests.json, transformers' answers for the tiny Llama: python -m tests.data.make_requests (needs torch)."""

import json
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.support import DATA, PROMPTS, write_checkpoint

DEFAULT = """{{ bos_token }}{% for d in documents or [] %}[{{ d.title }}:{{ d.text }}]{% endfor %}
{% for m in messages %}
{{ m.role[0] }}:{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content | trim }}|
{% endfor %}
{% if add_generation_prompt %}a:{% if enable_thinking is false %}(){% endif %}{{ mood }}{% endif %}"""
FOR_TOOLS = """{{ tools | tojson(indent=1, sort_keys=true) }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}
{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{{ m.tool_call_id }}|{% endfor %}
{% if add_generation_prompt %}a:{% endif %}"""
TEMPLATES = [{"name": "default", "template": DEFAULT}, {"name": "tool_use", "template": FOR_TOOLS}]
USER, ANSWER = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "it is "}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"b": 1, "a": "<x>"}}}]
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}
CHATS = [
    {"messages": [USER]},
    {"messages": [USER], "documents": [{"title": "t", "text": "x y"}]},
    {"messages": [USER], "chat_template_kwargs": {"enable_thinking": False, "mood": "calm"}},
    {"messages": [USER, ANSWER | {"reasoning_content": "so"}, USER]},
    {"messages": [USER, ANSWER | {"thinking": "hm"}, USER]},
    {"messages": [USER, ANSWER], "continue_final_message": True},
    {"messages": [USER, ANSWER], "add_generation_prompt": False},
    {"messages": [USER, CALL, {"role": "tool", "content": "2", "tool_call_id": "c1"}], "tools": TOOLS},
    {"messages": [USER, ANSWER], "tools": TOOLS, "continue_final_message": True},
]
PENALTIES = [(1.0, 0, 0), (1.5, 0, 0), (0.7, 0, 0), (1.0, 0.9, 0), (1.0, 0, 0.4), (1.3, -0.2, 0.3)]


def rendered(tokenizer, row):
    given = {key: value for key, value in row.items() if key not in ("messages", "chat_template_kwargs")}
    given = {"add_generation_prompt": "continue_final_message" not in row} | given | row.get("chat_template_kwargs", {})
    return tokenizer.apply_chat_template(row["messages"], return_dict=False, **given)


def logprobs_of(model, tokens):
    rows = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    return rows.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0].tolist()


def penalized(model, prompt, repetition, presence, frequency):
    def as_openai_states_it(tokens, scores):
        counts = torch.bincount(tokens[0, len(prompt) :], minlength=scores.shape[1])
        return scores - counts * frequency - (counts > 0) * presence

    options = {"repetition_penalty": repetition, "logits_processor": [as_openai_states_it], "eos_token_id": None}
    tokens = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12, **options)[0].tolist()
    row = {"repetition_penalty": repetition, "presence_penalty": presence, "frequency_penalty": frequency}
    answer = {"token_ids": tokens[len(prompt) :], "logprobs": logprobs_of(model, tokens)[len(prompt) - 1 :]}
    return {"row": row | {"token_ids": prompt}} | answer


with tempfile.TemporaryDirectory() as folder, torch.no_grad():
    write_checkpoint(Path(folder))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json", bos_token="<s>")
    tokenizer.chat_template = {each["name"]: each["template"] for each in TEMPLATES}
    expected = {
        "templates": TEMPLATES,
        "chats": [{"row": row, "prompt": rendered(tokenizer, row)} for row in CHATS],
        "penalties": [penalized(model, PROMPTS[number], *each) for each in PENALTIES for number in (0, 3)],
        "scores": [{"token_ids": prompt, "logprobs": logprobs_of(model, prompt)} for prompt in PROMPTS if prompt[1:]],
    }
rounded = json.loads(json.dumps(expected), parse_float=lambda text: round(float(text), 6))
(DATA / "requests.json").write_text(json.dumps(rounded) + "\n")

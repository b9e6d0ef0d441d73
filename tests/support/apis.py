"""One conversation on any of the three APIs, through its makers' SDK."""

import json
from dataclasses import dataclass, field

import anthropic

from tests.support.serving import WEATHER, assistant, user


@dataclass
class Said:
    """A reply, in the same form whichever API it came by. Each call is an id, name and value."""

    thought: str
    text: str
    calls: list
    finish: str
    prompt: int
    cached: int
    written: int
    raw: object = field(repr=False)


class Talk:
    """Keeps the history as an agent does. `fields` go with every request."""

    def __init__(self, served, tools=(), system=None, stream=False, **fields):
        self.served, self.tools, self.system = served, list(tools), system
        self.stream, self.fields, self.history = stream, fields, []

    def say(self, text, **options):
        self.history.append(user(text))
        return self.send(**options)

    def give(self, said, result, **options):
        self.history += self.results([call[0] for call in said.calls], result)
        return self.send(**options)

    def send(self, prefill=None, **options):
        start = [assistant(prefill)] if prefill else []
        return self.request([*self.history, *start], **{"model": "any"} | self.fields | options)


def _given(**fields):
    return {key: value for key, value in fields.items() if value is not None}


class ChatTalk(Talk):
    def results(self, ids, result):
        return [{"role": "tool", "tool_call_id": call, "content": result} for call in ids]

    def rewrite(self, arguments):
        self.history[-1]["tool_calls"][0]["function"]["arguments"] = json.dumps(arguments)

    def request(self, messages, effort=None, limit=None, schema=None, choice=None, **options):
        system = [{"role": "system", "content": self.system}] if self.system else []
        options |= _given(
            reasoning_effort=effort,
            max_tokens=limit,
            tools=self.tools or None,
            tool_choice=choice,
            response_format=schema
            and {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}},
        )
        ask = self.served.streamed if self.stream else self.served.ask
        reply = ask(*system, *messages, extra=options.pop("extra_body", None), **options)
        message, usage = reply.choices[0].message, reply.usage
        calls = [(call.id, call.function) for call in message.tool_calls or ()]
        returned = [
            {"id": call, "type": "function", "function": made.model_dump(include=_CALLED)}
            for call, made in calls
        ]
        self.history.append(assistant(message.content, **_given(tool_calls=returned or None)))
        return Said(
            getattr(message, "reasoning_content", None) or "",
            message.content or "",
            [(call, made.name, _value(made.arguments)) for call, made in calls],
            reply.choices[0].finish_reason,
            usage.prompt_tokens,
            usage.prompt_tokens_details.cached_tokens,
            usage.completion_tokens,
            reply,
        )


class MessagesTalk(Talk):
    @property
    def sdk(self):
        return anthropic_sdk(self.served)

    def results(self, ids, result):
        blocks = [{"type": "tool_result", "tool_use_id": call, "content": result} for call in ids]
        return [user(blocks)]

    def rewrite(self, arguments):
        self.history[-1]["content"][-1]["input"] = arguments

    def request(self, messages, effort=None, limit=None, schema=None, choice=None, **options):
        output = _given(
            effort=None if effort == "none" else effort,
            format=schema and {"type": "json_schema", "schema": schema},
        )
        options |= _given(
            max_tokens=limit or 2000,
            messages=messages,
            system=self.system,
            thinking=None if effort == "none" else {"type": "adaptive"},
            output_config=output or None,
            tools=list(map(as_anthropics, self.tools)) or None,
            tool_choice=choice and {"type": "any" if choice == "required" else choice},
        )
        if self.stream:
            with self.sdk.messages.stream(**options) as stream:
                reply = stream.get_final_message()
        else:
            reply = self.sdk.messages.create(**options)
        blocks = [block.model_dump(exclude_none=True) for block in reply.content]
        self.history.append(assistant(blocks))
        finishes = {"end_turn": "stop", "tool_use": "tool_calls", "max_tokens": "length"}
        usage = reply.usage
        return Said(
            "".join(block.get("thinking", "") for block in blocks),
            "".join(block.get("text", "") for block in blocks),
            [(block["id"], block["name"], block["input"]) for block in blocks if "input" in block],
            finishes.get(reply.stop_reason, reply.stop_reason),
            usage.input_tokens + usage.cache_read_input_tokens,
            usage.cache_read_input_tokens,
            usage.output_tokens,
            reply,
        )


class ResponsesTalk(Talk):
    def results(self, ids, result):
        return [{"type": "function_call_output", "call_id": call, "output": result} for call in ids]

    def rewrite(self, arguments):
        self.history[-1]["arguments"] = json.dumps(arguments)

    def request(self, messages, effort=None, limit=None, schema=None, choice=None, **options):
        options |= _given(
            input=messages,
            instructions=self.system,
            reasoning=effort and {"effort": effort},
            max_output_tokens=limit,
            tools=list(map(as_responses, self.tools)) or None,
            tool_choice=choice,
            text=schema and {"format": {"type": "json_schema", "name": "it", "schema": schema}},
        )
        if self.stream:
            with self.served.sdk.responses.stream(**options) as stream:
                *_, last = stream
            reply = last.response
        else:
            reply = self.served.sdk.responses.create(**options)
        self.history += [
            item.model_dump(exclude_none=True, warnings=False) for item in reply.output
        ]
        thoughts = [item.content[0].text for item in reply.output if item.type == "reasoning"]
        calls = [item for item in reply.output if item.type == "function_call"]
        return Said(
            "".join(thoughts),
            reply.output_text,
            [(call.call_id, call.name, _value(call.arguments)) for call in calls],
            "length" if reply.status == "incomplete" else "tool_calls" if calls else "stop",
            reply.usage.input_tokens,
            reply.usage.input_tokens_details.cached_tokens,
            reply.usage.output_tokens,
            reply,
        )


TALKS = {"chat": ChatTalk, "messages": MessagesTalk, "responses": ResponsesTalk}
_CALLED = {"name", "arguments"}


def _value(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return None


def anthropic_sdk(served):
    if not hasattr(served, "anthropic"):
        url = served.url.removesuffix("/v1")
        served.anthropic = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)
    return served.anthropic


def as_anthropics(tool=WEATHER):
    function = dict(tool["function"])
    function["input_schema"] = function.pop("parameters")
    return function


def as_responses(tool=WEATHER):
    return {"type": "function"} | tool["function"] if "function" in tool else tool


def events_of(response):
    """The data of a stream's events, as they arrive."""
    lines = (line for line in response.iter_lines() if line.startswith("data: {"))
    return (json.loads(line.removeprefix("data: ")) for line in lines)

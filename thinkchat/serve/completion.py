"""A generation's parts as a chat completion: chunk by chunk, or whole."""

import json
import os
import time

from thinkchat.core import figures
from thinkchat.core.logprobs import Candidate
from thinkchat.core.messages import Reasoning, Text, ToolCall
from thinkchat.core.openai import Json, write_call
from thinkchat.core.reply import Reply
from thinkchat.generate.events import Event, PartDelta, PartStarted
from thinkchat.generate.generation import Generation
from thinkchat.serve.parsing import ParsedRequest
from thinkchat.serve.transcripts import Recalled
from thinkchat.support import records
from thinkchat.support.text import estimate_tokens

_FIELDS = {"reasoning": "reasoning_content", "answer": "content"}


def _candidate(candidate: Candidate) -> Json:
    return {"token": candidate.text, "logprob": candidate.logprob, "bytes": list(candidate.raw)}


class Completion:
    """Encodes one reply. A preset's text is sent too, since the client has not seen it."""

    def __init__(self, asked: ParsedRequest, recalled: Recalled, model: str) -> None:
        self.asked, self.recalled = asked, recalled
        facts = Reply.under(asked.preset).replace(notices=asked.notices)
        self.generation = Generation(recalled.request, facts, earlier=recalled.earlier)
        self.so_far = self.generation.so_far
        self._spans_sent = self._calls_sent = 0
        name = f"{model}@{asked.preset.name}" if asked.preset.name else model
        self._head = {
            "id": f"chatcmpl-{os.urandom(12).hex()}",
            "created": int(time.time()),
            "model": name,
        }

    def opening(self) -> Json:
        return self._chunk({"role": "assistant", "content": ""})

    def encode(self, event: Event) -> Json | None:
        """The chunk that tells the client of the event, if any does."""
        match event:
            case PartDelta(side, text):
                return self._text_chunk(_FIELDS[side], text)
            case PartStarted(Reasoning(text)) if text and not self.asked.own:
                return self._chunk({"reasoning_content": text})
            case PartStarted(Text(text)) if text and not self.asked.own:
                return self._chunk({"content": text})
            case PartStarted(ToolCall() as call):
                index, self._calls_sent = self._calls_sent, self._calls_sent + 1
                return self._chunk({"tool_calls": [{"index": index} | write_call(call)]})
        return None

    def closing(self, usage_apart: bool) -> list[Json]:
        last = self._chunk({}, self.finish_reason)
        if usage_apart:
            return [last, last | {"choices": []} | self._figures()]
        return [last | self._figures()]

    def whole(self) -> Json:
        written, own = self.so_far.message, self.asked.own
        message: Json = {"role": "assistant", "content": written.content.removeprefix(own.answer)}
        if reasoning := written.reasoning.removeprefix(own.reasoning):
            message["reasoning_content"] = reasoning
        if written.calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = list(map(write_call, written.calls))
        choice = {"index": 0, "message": message, "finish_reason": self.finish_reason}
        choice["logprobs"] = self._logprobs(0)
        return self._head | {"object": "chat.completion", "choices": [choice]} | self._figures()

    @property
    def finish_reason(self) -> str:
        finish = self.so_far.reply.finish
        return "tool_calls" if finish == "stop" and self.so_far.calls else finish

    def _chunk(self, delta: Json, finish: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]}

    def _text_chunk(self, field: str, text: str) -> Json:
        chunk, logprobs = self._chunk({field: text}), self._logprobs(self._spans_sent)
        self._spans_sent = len(self.so_far.logprobs.spans)
        if logprobs:
            chunk["choices"][0]["logprobs"] = logprobs
        return chunk

    def _logprobs(self, first: int) -> Json | None:
        """OpenAI's form has only the answer's. Those of the reasoning stand beside them."""
        logprobs = self.so_far.logprobs
        if not logprobs.tokens:
            return None
        lists: Json = {"content": [], "reasoning_content": []}
        for span in logprobs.spans[first:]:
            lists[_FIELDS[span.side]] += [
                _candidate(token) | {"top_logprobs": list(map(_candidate, token.top))}
                for token in logprobs.at(span)
            ]
        return lists

    def _counts(self) -> tuple[dict[str, int], list[str]]:
        """Clients need integers, so what a server does not count is estimated, and named."""
        usage, sent, message = self.so_far.reply.usage, self.so_far.prompt, self.so_far.message
        prompt, tools = sent.text if sent else "", self.asked.request.tools
        if usage.prompt is None and tools and not (sent and sent.exact):
            prompt += json.dumps(tools.offered, ensure_ascii=False)
        calls = "".join(call.name + call.arguments for call in message.calls)
        counts = {
            "prompt": max(estimate_tokens(prompt), usage.cached or 0),
            "cached": 0,
            "generated": estimate_tokens(message.reasoning + message.content + calls),
            "reasoning": estimate_tokens(message.reasoning),
        }
        known = {name: count for name in counts if (count := getattr(usage, name)) is not None}
        return counts | known, sorted({*usage.estimated, *(counts.keys() - known.keys())})

    def _figures(self) -> Json:
        reply = self.so_far.reply
        counts, estimated = self._counts()
        usage = {
            "prompt_tokens": counts["prompt"],
            "completion_tokens": counts["generated"],
            "total_tokens": counts["prompt"] + counts["generated"],
            "prompt_tokens_details": {"cached_tokens": counts["cached"]},
            "completion_tokens_details": {"reasoning_tokens": counts["reasoning"]},
        }
        own = {
            "reasoning_end": reply.reasoning_end,
            "prefill_applied": reply.applied,
            "estimated": estimated,
            "timing": reply.timing,
            "miss": reply.miss,
            "probes": figures.probes_json(reply),
            "probed_tokens": reply.usage.probed,
            "notices": reply.notices,
        }
        return {"usage": usage, "thinkchat": records.dump(own)}

"""Reports a LangGraph or LangChain agent's steps and token usage to loopwarden.

    graph.invoke(state, {"callbacks": [LoopwardenCallback()]})

Outside `loopwarden run` it does nothing, and a failure to report never fails the agent.
"""

import contextlib
import json
import os
import time
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolMessage
from langchain_core.outputs import LLMResult

# Escaped as JSON, two texts of this length still fit in a line of 4 MiB.
LONGEST_TEXT = 150_000


def _shortened(text: str) -> str:
    half = LONGEST_TEXT // 2
    return text if len(text) <= LONGEST_TEXT else f"{text[:half]}\n{text[-half:]}"


class LoopwardenCallback(BaseCallbackHandler):
    """Agents are judged apart by name: `agent`, else the name that LangChain gave the agent."""

    def __init__(self, agent: str | None = None) -> None:
        self._agent = agent
        self._open: dict[UUID, tuple[float, dict[str, Any]]] = {}

    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **kwargs: Any) -> None:
        self._begin(run_id, kwargs, model=(kwargs.get("metadata") or {}).get("ls_model_name"))

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        # Each choice of one call repeats the call's usage.
        messages = (getattr(choices[0], "message", None) for choices in response.generations if choices)
        used = next((usage for message in messages if (usage := getattr(message, "usage_metadata", None))), None)
        if used is None:
            self._open.pop(run_id, None)
            return
        cached = used.get("input_token_details", {}).get("cache_read") or 0
        usage = {"input_tokens": used["input_tokens"], "cached_tokens": cached, "output_tokens": used["output_tokens"]}
        self._end(run_id, usage=usage)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self._open.pop(run_id, None)

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, *, run_id: UUID, **kwargs: Any) -> None:
        self._begin(run_id, kwargs, tool=serialized.get("name") or "tool", input=_shortened(input_str))

    def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        # A message's own text form holds its call id, which would make every result look new.
        is_message = isinstance(output, ToolMessage)
        text = str(output.content if is_message else output)
        self._end(run_id, output=_shortened(text), failed=is_message and output.status == "error")

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self._end(run_id, output=_shortened(f"{type(error).__name__}: {error}"), failed=True)

    def _begin(self, run_id: UUID, context: dict[str, Any], **fields: Any) -> None:
        agent = self._agent or (context.get("metadata") or {}).get("lc_agent_name") or "langgraph"
        self._open[run_id] = (time.monotonic(), {"agent": agent, "pid": os.getpid(), **fields})

    def _end(self, run_id: UUID, **fields: Any) -> None:
        opened, path = self._open.pop(run_id, None), os.environ.get("LOOPWARDEN_STEPS")
        if opened is None or not path:
            return
        line = json.dumps({**opened[1], **fields, "seconds": time.monotonic() - opened[0]}, ensure_ascii=False)
        # One unbuffered write, so that lines from several processes never mix.
        with contextlib.suppress(OSError), open(path, "ab", buffering=0) as steps:
            steps.write(f"{line}\n".encode(errors="replace"))

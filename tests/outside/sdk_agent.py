"""An agent on the OpenAI SDK that knows nothing of loopwarden."""

import json
import subprocess

from openai import OpenAI

client = OpenAI()
tools = [{"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}}]
messages = [{"role": "user", "content": "begin"}]
while True:
    stream = client.chat.completions.create(
        model="one", messages=messages, tools=tools, stream=True, stream_options={"include_usage": True}
    )
    calls = [call for chunk in stream for call in chunk.choices[0].delta.tool_calls or []]
    if not calls:
        break
    messages.append({"role": "assistant", "tool_calls": [call.model_dump() for call in calls]})
    for call in calls:
        output = subprocess.getoutput(json.loads(call.function.arguments)["command"])
        messages.append({"role": "tool", "tool_call_id": call.id, "content": output})

"""A real LangGraph graph on a scripted model. With `loop` its tool always fails; otherwise it finds something new."""

import sys
import time

from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from loopwarden_langgraph import LoopwardenCallback

is_looping = sys.argv[1] == "loop"


@tool
def fetch(page: int) -> str:
    """Fetches a page."""
    time.sleep(0.02)
    if is_looping:
        raise PermissionError("the token has expired")
    return f"page {page}\nhas {page * 7} rows"


def replies():
    usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110, "input_token_details": {"cache_read": 40}}
    for page in range(5000 if is_looping else 20):
        yield AIMessage(
            "", tool_calls=[{"name": "fetch", "args": {"page": page}, "id": f"c{page}"}], usage_metadata=usage
        )
    yield AIMessage("done", usage_metadata=usage)


model = GenericFakeChatModel(messages=replies())
graph = StateGraph(MessagesState)
graph.add_node("model", lambda state: {"messages": model.invoke(state["messages"])})
graph.add_node("tools", ToolNode([fetch], handle_tool_errors=True))
graph.add_edge(START, "model")
graph.add_conditional_edges("model", tools_condition)
graph.add_edge("tools", "model")
graph.compile().invoke({"messages": ["go"]}, {"callbacks": [LoopwardenCallback("scraper")], "recursion_limit": 20000})

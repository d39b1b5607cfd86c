"""A LangGraph graph of a model and its tools, through Chat Completions."""

from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from shop import INSTRUCTIONS, cancel_order, change_address, refund_order

tools = [tool(function, parse_docstring=True) for function in (refund_order, cancel_order, change_address)]


def run(task, model):
    llm = ChatOpenAI(model=model.name, base_url=model.base_url, api_key=model.api_key).bind_tools(tools)

    def call_model(state):
        return {"messages": [llm.invoke([("system", INSTRUCTIONS), *state["messages"]])]}

    def retry_after_error(state):
        return "model" if state["messages"][-1].status == "error" else END

    graph = StateGraph(MessagesState)
    graph.add_node("model", call_model)
    graph.add_node("tools", ToolNode(tools))
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", tools_condition)
    graph.add_conditional_edges("tools", retry_after_error)
    last = graph.compile().invoke({"messages": task.messages})["messages"][-1]
    return last.content if last.type == "tool" else "The ticket is still open."

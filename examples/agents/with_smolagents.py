"""smolagents, which requires a tool call in every reply, and rewrites its history as plain text."""

from shop import INSTRUCTIONS, cancel_order, change_address, refund_order
from smolagents import ActionStep, LogLevel, OpenAIModel, ToolCallingAgent, tool

tools = [tool(function) for function in (refund_order, cancel_order, change_address)]


def run(task, model):
    llm = OpenAIModel(model.name, api_base=model.base_url, api_key=model.api_key)
    agent = ToolCallingAgent(tools, llm, instructions=INSTRUCTIONS, max_steps=2, verbosity_level=LogLevel.OFF)
    for step in agent.run(task.prompt, stream=True):
        if isinstance(step, ActionStep) and step.observations and not step.is_final_answer:
            return step.observations
    return "The ticket is still open."

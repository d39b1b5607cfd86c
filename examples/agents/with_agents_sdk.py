"""The OpenAI Agents SDK, through the Responses API. One agent hands each ticket off to one of two others."""

from agents import (
    Agent,
    AgentsException,
    ModelSettings,
    OpenAIProvider,
    RunConfig,
    Runner,
    function_tool,
    handoff,
)
from agents.extensions.handoff_filters import remove_all_tools
from openai import AsyncOpenAI
from shop import INSTRUCTIONS, cancel_order, change_address, refund_order

returns = Agent(
    name="returns",
    handoff_description="For orders that are damaged or not wanted.",
    instructions=INSTRUCTIONS,
    tools=[function_tool(refund_order), function_tool(cancel_order)],
    tool_use_behavior="stop_on_first_tool",
)
delivery = Agent(
    name="delivery",
    handoff_description="For orders that must go to another city.",
    instructions=INSTRUCTIONS,
    tools=[function_tool(change_address)],
    tool_use_behavior="stop_on_first_tool",
)
triage = Agent(
    name="triage",
    instructions="You sort tickets for a shop. Always transfer the ticket to the right agent.",
    handoffs=[handoff(agent, input_filter=remove_all_tools) for agent in (returns, delivery)],
)


async def run(task, model):
    async with AsyncOpenAI(base_url=model.base_url, api_key=model.api_key) as client:
        provider = OpenAIProvider(openai_client=client)
        config = RunConfig(
            model=model.name,
            model_provider=provider,
            model_settings=ModelSettings(tool_choice="required"),
            tracing_disabled=True,
        )
        try:
            result = await Runner.run(triage, task.messages, run_config=config)
        except AgentsException:  # The model's own mistake should score 0, and not be left out.
            return "The ticket is still open."
    return result.final_output

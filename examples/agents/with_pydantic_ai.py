"""pydantic-ai, through the Responses API. Each tool is an output function, so calling one ends the run."""

from pydantic_ai import Agent, ToolOutput, UnexpectedModelBehavior
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider
from shop import INSTRUCTIONS, cancel_order, change_address, refund_order

outputs = [ToolOutput(tool, name=tool.__name__) for tool in (refund_order, cancel_order, change_address)]
agent = Agent(instructions=INSTRUCTIONS, output_type=outputs)


async def run(task, model):
    provider = OpenAIProvider(base_url=model.base_url, api_key=model.api_key)
    try:
        result = await agent.run(task.prompt, model=OpenAIResponsesModel(model.name, provider=provider))
    except UnexpectedModelBehavior:  # The model's own mistake should score 0, and not be left out.
        return "The ticket is still open."
    return result.output

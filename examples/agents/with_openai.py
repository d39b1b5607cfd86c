"""A plain loop on the `openai` SDK, through Chat Completions."""

import json

import openai
from shop import INSTRUCTIONS, cancel_order, change_address, refund_order


def schema(function, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    description = function.__doc__.splitlines()[0]
    return {"name": function.__name__, "description": description, "parameters": parameters}


ORDER_ID = {"type": "integer", "description": "The order's number."}
FUNCTIONS = {function.__name__: function for function in (refund_order, cancel_order, change_address)}
SCHEMAS = [
    schema(refund_order, order_id=ORDER_ID),
    schema(cancel_order, order_id=ORDER_ID),
    schema(change_address, order_id=ORDER_ID, city={"type": "string", "description": "The new city."}),
]
TOOLS = [{"type": "function", "function": function} for function in SCHEMAS]
HTTP_CLIENT = openai.DefaultHttpxClient()  # A new one for each episode would load all certificates again.


def run(task, model):
    client = openai.OpenAI(base_url=model.base_url, api_key=model.api_key, http_client=HTTP_CLIENT)
    messages = [{"role": "system", "content": INSTRUCTIONS}, *task.messages]
    while True:
        response = client.chat.completions.create(model=model.name, messages=messages, tools=TOOLS)
        message = response.choices[0].message
        if not message.tool_calls:
            return "The ticket is still open."
        messages.append(message)
        for call in message.tool_calls:
            try:
                return FUNCTIONS[call.function.name](**json.loads(call.function.arguments))
            except (KeyError, TypeError) as error:
                messages.append({"role": "tool", "tool_call_id": call.id, "content": f"Error: {error!r}"})

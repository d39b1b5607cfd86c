// A program that is not Python, through Anthropic's Messages protocol. It needs Node.js 18 and no package.
import { text } from "node:stream/consumers";

const order_id = { type: "integer", description: "The order's number." };
const city = { type: "string", description: "The new city." };
const tool = (name, description, properties) => ({
  name,
  description,
  input_schema: { type: "object", properties, required: Object.keys(properties) },
});
const tools = [
  tool("refund_order", "Refunds an order that arrived damaged.", { order_id }),
  tool("cancel_order", "Cancels an order that is not wanted.", { order_id }),
  tool("change_address", "Sends an order to another city.", { order_id, city }),
];
const functions = new Map([
  ["refund_order", (input) => `Order ${input.order_id} is refunded.`],
  ["cancel_order", (input) => `Order ${input.order_id} is cancelled.`],
  ["change_address", (input) => `Order ${input.order_id} is sent to ${input.city}.`],
]);

const task = JSON.parse(await text(process.stdin));
const response = await fetch(`${process.env.ANTHROPIC_BASE_URL}/v1/messages`, {
  method: "POST",
  headers: {
    "x-api-key": process.env.ANTHROPIC_API_KEY,
    "anthropic-version": "2023-06-01",
    "content-type": "application/json",
  },
  body: JSON.stringify({
    model: task.model,
    max_tokens: 256,
    system: "You settle tickets for a shop. Call the one tool that the ticket needs.",
    messages: [{ role: "user", content: task.prompt }],
    tools,
  }),
});
if (!response.ok) throw new Error(await response.text());
const call = (await response.json()).content.find((block) => block.type === "tool_use");
console.log(functions.get(call?.name)?.(call.input) ?? "The ticket is still open.");

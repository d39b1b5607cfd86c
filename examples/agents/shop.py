"""The tools that the example agents share, and the reward. Each agent returns what its tool said."""

INSTRUCTIONS = "You settle tickets for a shop. Call the one tool that the ticket needs."


def refund_order(order_id: int) -> str:
    """Refunds an order that arrived damaged.

    Args:
        order_id: The order's number.
    """
    return f"Order {order_id} is refunded."


def cancel_order(order_id: int) -> str:
    """Cancels an order that is not wanted.

    Args:
        order_id: The order's number.
    """
    return f"Order {order_id} is cancelled."


def change_address(order_id: int, city: str) -> str:
    """Sends an order to another city.

    Args:
        order_id: The order's number.
        city: The new city.
    """
    return f"Order {order_id} is sent to {city}."


def settled(reply, answer, order):
    outcome = answer["status"] if "status" in answer else f"sent to {answer['city']}"
    return reply == f"Order {order} is {outcome}."

"""The `math` reward, which finds a completion's final answer and compares it with the reference."""

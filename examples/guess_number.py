"""A custom environment: find a number in a few guesses. Run this file to train on it."""

import random
import re

import sapwood


class GuessNumber:
    async def reset(self, task):
        self.secret = random.Random(task.seed).randint(1, 9)  # the attempts of a group share the seed
        return "I am thinking of a number from 1 to 9. Guess it. Reply with one digit."

    async def step(self, action):
        found = re.search(r"[1-9]", action["content"])
        if not found:
            return sapwood.Step("Reply with one digit.", reward={"format": -0.1})
        guess = int(found[0])
        if guess == self.secret:
            return sapwood.Step(reward={"found": 1.0}, done=True)
        return sapwood.Step("Higher." if guess < self.secret else "Lower.")


if __name__ == "__main__":
    sapwood.train(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        out="runs/guess_number",
        env=GuessNumber,
        steps=20,
        rollout={"max_turns": 4, "max_tokens": 8},
        lora={"rank": 8},
    )

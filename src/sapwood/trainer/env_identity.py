"""Hashes what a recipe's episodes are played against: its tools, environment or agent, and any teacher."""

from sapwood.config.recipe import Recipe
from sapwood.config.record import to_table
from sapwood.envs.catalog import open_built_in
from sapwood.rewards.code_hash import hash_code
from sapwood.rollout.outside.config import hash_agent
from sapwood.runs.hashes import hash_value


def env_identity(recipe: Recipe) -> dict[str, str]:
    """Returns a hash of each of them, by a name that a message about a change can show."""
    identity = {f"tool {number}": hash_code(tool) for number, tool in enumerate(recipe.tools, 1)}
    if recipe.env is not None:
        identity["class"] = hash_code(recipe.env)
        identity["options"] = hash_value(to_table(recipe)["env_options"])
    if recipe.agent is not None:
        identity["agent"] = hash_agent(recipe.agent)
    if built_in_env := open_built_in(recipe.env, recipe.env_options):
        identity |= built_in_env.identity()
    for section in recipe.feature_sections.values():
        identity |= section.identity()
    return identity

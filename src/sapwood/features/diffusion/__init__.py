"""A masked diffusion model as the policy. It fills in a completion of fixed length over several steps."""

PROVIDES = {
    "policy": {"diffusion": "spec:DiffusionSpec"},
    "section": {"diffusion": "config:DiffusionConfig"},
    "public": {"DiffusionModel": "generate:DiffusionModel"},
}

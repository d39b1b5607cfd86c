"""One folder for each optional part of Sapwood. The core finds them through `sapwood.registry`.

A feature may import the core, and no other feature. Deleting a folder removes only that feature.
"""

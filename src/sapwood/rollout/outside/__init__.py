"""Plays episodes with an agent that was written without Sapwood, and that calls the model over HTTP.

`programs` runs the user's function or command, `session` answers and records the calls of one episode, and
`agent` ties the two to the endpoint.
"""

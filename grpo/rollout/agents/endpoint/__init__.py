"""Trains a user's own agent, which calls the policy through an OpenAI-compatible endpoint.

    program --HTTP--> server --> episode --> engine
    (programs.py)                   |
                                 history ---> the trajectory's sequences

`requests` and `responses` are the API's two directions, and `chat` turns messages into ids and ids into messages.
"""

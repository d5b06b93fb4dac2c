"""This package turns a request into tokens, and its tokens into an answer. `frontend.py` is the way in.

A chat is a list of typed items (`items.py`), which are tidied (`conversation.py`), and then rendered and tokenised, for
most models through a Jinja template (`templates/`) and for the others in Python (`renderers/`). If its answer needs a
format, it gets a grammar (`grammar.py`). A `Generation` then detokenises and parses the answer (`parsing/`). All of
these follow the model's dialect (`dialects/`).
"""

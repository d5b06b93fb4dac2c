"""This package turns a request into tokens, and its tokens into an answer. `frontend.py` is the way in.

A chat is made plain (`conversation.py`), rendered (`templates/`) and tokenised (`tokenizer.py`). If its answer needs
a format, it gets a grammar (`grammar.py`). A `Generation` then detokenises and parses the answer (`parsing/`).
All of these follow the model's dialect (`dialects/`).
"""

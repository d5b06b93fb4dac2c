"""This package writes the chats of models that publish no Jinja template."""

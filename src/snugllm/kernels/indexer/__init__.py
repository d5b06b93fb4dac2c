"""An indexer scores every earlier token cheaply, and sparse attention then reads only the best of them."""

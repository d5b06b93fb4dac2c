"""The device owns each slot's length. These operations place a decode's row there, draft for it, and accept it."""

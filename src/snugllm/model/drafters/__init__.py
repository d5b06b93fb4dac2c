"""A drafter guesses the tokens that will follow a request's last. Each method is one file here."""

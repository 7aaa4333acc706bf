"""Tables: their format, reading them, and the loop that fills them."""

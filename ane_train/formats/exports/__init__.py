"""What every export goes through: its rounding and the score of that, its card, and its destination."""

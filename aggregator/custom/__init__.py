"""Users' own metrics: importing them, and running them where they can do no harm."""

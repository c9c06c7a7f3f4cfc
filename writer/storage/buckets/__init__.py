"""What `ObjectStore` is made of: its clients, their credentials, and how long requests wait."""

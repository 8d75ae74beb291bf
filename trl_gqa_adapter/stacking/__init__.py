"""One of our adapters over another PEFT method, or under one. Only the top stage trains, switches and is saved."""

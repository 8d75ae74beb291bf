"""The configs, and the record of the adapters on one model: planning, adding, switching, merging and removing."""

"""Reading a sweep out of the store: tables, chosen cells, saved models, and the mirror in MLflow."""

"""Works out each cell's steps, their ids and their cost. `orchestrator/planner.py` applies this to a whole sweep."""

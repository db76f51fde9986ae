"""The TrainingJob resource and the messages between operator and agents.

Nothing is imported here: the agent uses `names` and `wire` in images that have no pydantic.
"""

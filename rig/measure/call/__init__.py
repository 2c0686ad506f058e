"""One call: from the history, through the policy, to the engine and the record."""

"""The invoker worker: it owns upstream sessions, and puts each call on the record before it sends it."""

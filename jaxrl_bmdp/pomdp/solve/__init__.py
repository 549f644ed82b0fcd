"""`pomdp.solve`: EM with a search over states, and exploration directed by visit counts."""

"""The built-in methods. They import only public `clbench` names and each other.

Each has a NAME.toml beside its code, with its class, its version and its card. So listing methods and
building the leaderboard need no torch.
"""

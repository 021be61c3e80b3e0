"""The built-in methods. They import only public `clbench` names and each other."""

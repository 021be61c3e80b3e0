"""Sphinx's settings for the manual."""

project = "clbench"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
myst_heading_anchors = 3
# It would turn the dashes of an option into one long dash.
smartquotes = False

default_role = "code"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False

html_theme = "furo"
html_title = "clbench manual"
html_copy_source = html_show_copyright = False
html_theme_options = {"announcement": '<a href="../index.html">Go to the leaderboard</a>'}

"""How Sphinx builds the manual: `make docs`."""

import lightning_utils

project, version = "lightning_utils", lightning_utils.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", f"{project} {version}", False
html_static_path, html_css_files = ["style.css"], ["style.css"]

myst_heading_anchors = 3  # so that a link to a heading is written as it is for GitHub

default_role = "literal"  # so that backticks mean in a docstring what they mean in Markdown
autodoc_default_options = {"members": True}
autodoc_inherit_docstrings = False  # or Lightning's hooks would be listed with Lightning's text
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

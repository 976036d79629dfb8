site_name: gradatim
site_dir: out/site
theme:
  name: readthedocs
  navigation_depth: 2
use_directory_urls: false
strict: true
validation:
  anchors: warn
  omitted_files: warn
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]

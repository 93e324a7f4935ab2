# The settings of Zensical. site.py expands the nav, and writes them beside the finished pages.
site_name: evojax_lab
site_description: Evolutionary algorithms on JAX

# `folder/*` stands for the pages of that folder which are not named here.
nav:
  Start: [index.md, tutorial.md, gallery.md, troubleshooting.md]
  Guides by task:
    - auto.md
    - environments.md
    - simulator.md
    - models.md
    - language-models.md
    - diversity.md
    - research.md
    - migrating.md
  Guides to the parts: [problems.md, strategies.md, networks.md, extending.md]
  Guides to running: [running.md, experiments.md, files.md, devices.md]
  Notebooks: [notebooks/quickstart.md, notebooks/*]
  Reference: [reference/*]
  API: [api.md, api/*]
  Results:
    - results.md
    - results/speed.md
    - results/optimizers.md
    - results/recipes.md
    - results/gpu.md
  Background: [architecture.md, CHANGELOG.md, CONTRIBUTING.md]

validation:
  invalid_links: true
  invalid_link_anchors: true

theme:
  font: false  # It would come from another host.
  features: [content.code.copy, navigation.footer, search.highlight, toc.follow]

extra_css: [assets/manual.css]
extra:
  # Unless a script of this name is given, the offline plugin fetches one from another host.
  polyfills: [assets/iframe-worker.js]

markdown_extensions:
  - attr_list
  - tables
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - offline
  - search:
      # Also split at dots, so that `history` finds `plot.history`.
      separator: '[\s\-.,:=()\[\]"]+'
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: ["docs.builder.docstrings:AsInHelp"]
            docstring_style: null
            show_root_heading: true
            show_source: false
            show_bases: false
            show_labels: false
            filters: ["!^_", "^__call__$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            line_length: 72

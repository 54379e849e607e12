site_name: anydnn
site_description: cuDNN for any array
copyright: MIT licence. Not affiliated with or endorsed by NVIDIA.
site_dir: build/site
strict: true
use_directory_urls: false  # so that the built pages also open from a folder

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Start:
      - install.md
      - first-steps.md
      - examples.md
  - Filters:
      - filters.md
      - dask.md
  - Models:
      - train.md
      - finetune.md
      - inference.md
      - generate.md
      - attention.md
      - rnn.md
      - parallel.md
  - Gradients and speed:
      - gradients.md
      - capture.md
      - tuning.md
      - cpu.md
  - Other libraries:
      - torch.md
      - torch-ops.md
      - jax.md
      - jax-train.md
      - cupy.md
      - migration.md
      - cudnn.md
  - Reference:
      - ops.md
      - arrays.md
      - errors.md
      - accuracy.md
      - reliability.md
      - performance.md
      - op-table.md
      - conformance.md
  - API:
      - Ops: reference/ops.md
      - Gradients, plans, arrays and errors: reference/core.md
      - reference/nn.md
      - reference/ndimage.md
      - reference/signal.md
      - reference/jax.md
      - reference/dask.md
      - reference/cudnn.md
      - reference/compat.md
  - Contributing:
      - architecture.md
      - kernels.md
      - new-op.md
      - testing.md

theme:
  name: material
  font: false  # the pages load nothing from other sites
  icon:
    logo: material/layers-triple
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: indigo
      toggle: {icon: material/weather-night, name: Dark colours}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: indigo
      toggle: {icon: material/weather-sunny, name: Light colours}

extra_css: [assets/manual.css]

markdown_extensions:
  - def_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: null
            extensions: [tools/docstrings.py]
            heading_level: 2
            filters: ["!^_", "^__(call|getitem)__$"]
            group_by_category: false
            inherited_members: [__init__, lr, step]
            line_length: 80
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

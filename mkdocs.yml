site_name: loopgroup
theme:
  name: material
  font: false
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - Using it:
      - groups.md
      - nurseries.md
      - cancellation.md
      - shutdown.md
      - services.md
      - channels.md
      - pipelines.md
      - backend.md
  - In production:
      - asgi.md
      - metrics.md
      - deployment.md
      - performance.md
      - guarantees.md
  - Choosing it:
      - comparison.md
      - netty.md
  - Inside:
      - turn.md
      - architecture.md
      - contributing.md
  - api.md

site_name: loopgroup
theme:
  name: material
  font: false
markdown_extensions:
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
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
  - Guides:
      - Running work:
          - groups.md
          - sharing.md
          - nurseries.md
          - backend.md
      - Networking:
          - services.md
          - existing-servers.md
          - clients.md
          - channels.md
          - pipelines.md
          - tls.md
          - proxies.md
      - In production:
          - asgi.md
          - deployment.md
          - metrics.md
          - hangs.md
  - Concepts:
      - cancellation.md
      - shutdown.md
      - turn.md
      - comparison.md
      - netty.md
  - Reference:
      - api.md
      - asgi-reference.md
      - typing.md
      - guarantees.md
      - performance.md
      - glossary.md
  - Working on it:
      - architecture.md
      - contributing.md
      - tested-promises.md

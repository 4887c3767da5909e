site_name: sb3_ext
strict: true
theme:
  name: material
  font: false  # Use the reader's own fonts, so that the pages ask no other host for anything.
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: sphinx
            docstring_options:
              warnings: false  # Many arguments arrive through `**options`. A test checks that each is described.
            docstring_section_style: list
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
            show_bases: false
            heading_level: 3
            filters: ["!^_"]
nav:
  - index.md
  - Train:
      - your-environment.md
      - plant.md
      - algorithms.md
      - discrete.md
      - continuous.md
      - images-and-boards.md
      - memory.md
      - exploration.md
      - imitation.md
      - offline.md
      - actor-critic.md
      - distributed.md
  - Use:
      - saving.md
      - sharing.md
      - zoo.md
      - compare.md
  - Measurements:
      - results.md
      - speed.md
  - migrating.md
  - extending.md
  - Reference:
      - reference.md
      - training-details.md
      - logs-details.md
      - tools-details.md
      - speed-details.md

site_name: parajax
site_description: Map a JAX function over a batch on all of a machine's devices

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]

extra_css: [tables.css]
nav:
  - Getting started: index.md
  - Arguments and results: arguments.md
  - Whole programs: jit.md
  - Grids: vectorize.md
  - Engines: engines.md
  - What the compiler takes: operations.md
  - Checking a result: checking.md
  - Chunks and memory: chunks.md
  - Performance: performance.md
  - Long runs: long-runs.md
  - Tuning: tuning.md
  - Several machines: several-machines.md
  - Examples: examples.md
  - Recipes: recipes.md
  - Coming from other maps: migrating.md
  - Limits and common errors: limits.md
  - Upgrading: upgrading.md
  - API reference: api.md
  - Checkpoint format: checkpoint-format.md
  - Architecture: architecture.md
  - The compiler: compiler.md

validation:
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

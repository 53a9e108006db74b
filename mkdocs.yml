site_name: interp
site_dir: dist/site
use_directory_urls: false
strict: true
theme: { name: readthedocs, highlightjs: false }
hooks: [.ci/manual.py]
validation: { omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn }
nav:
  - Start here: index.md
  - Which analyzer?: questions.md
  - The basics: [results.md, tasks.md, engine.md, models.md, large-models.md, corpora.md, from-transformer-lens.md, interop.md]
  - Explaining a prediction: [graph.md, acc.md, explorer.md, lens-and-attribution.md, patching.md, heads-and-neurons.md]
  - Testing a circuit: [edges.md, scrubbing.md, signals.md, circuit-families.md, second-opinion.md, recall.md]
  - Reading and steering: [probes.md, probes-related.md, resampling.md, steering.md, steering-contrast.md, steering-dial.md, steering-gss.md, dc-sae.md]
  - Comparing models: [diff.md, alignment.md, shadow-casting.md]
  - Kernels: [dash-attention.md, kernels.md, gpu.md]
  - Glossary: glossary.md
  - Reference: [reference/analyzers.md, reference/python.md, command-line.md, formats.md, CHANGELOG.md]
  - Reproductions and benchmarks:
      - benchmarks/index.md
      - benchmarks/circuits.md
      - benchmarks/probes.md
      - benchmarks/steering.md
      - benchmarks/behaviour.md
      - benchmarks/representations.md
      - benchmarks/recall.md
      - benchmarks/engine.md
      - benchmarks/kernels.md
  - Extending interp: [plug-ins.md, architecture.md, contributing.md]

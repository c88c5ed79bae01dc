"""Speed and quality benchmarks. See docs/performance.md and docs/pretrained.md."""

# Hufnagel et al.'s method as published. For their ASM baseline, add the stage {scale: 0, steps: 10, moves: asm}.
atlas:
  shape:
    correspondences: false
    transform: affine
    widths: [2.0, 1.6, 1.3, 1.1, 1.0, 0.9, 0.8, 0.8]
  appearance:
    kind: edges
    step_mm: 1.0
    rays: {reach: 8}
  segmentation:
    evolution: {generations: 10, population: 64, vertices: 500}
    stages:
      - {scale: 0, steps: 8, moves: matched}
    # The paper halves the sum of its forces, with α = 0.35 and β = 1.
    forces: {internal: 0.175, external: 0.5}

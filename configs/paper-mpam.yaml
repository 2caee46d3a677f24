# Chung and Delingette's method as published (section 5.3). Start it with --start, or crossval --true-pose.
atlas:
  reference: {refinement: 1.05}  # About 3,900 vertices, whose dual simplex mesh has the paper's 7,586.
  clustering: {variant: hierarchical, measure: diagonal, tolerance: 2, landmarks: 600}
  appearance:
    kind: mpam
    measure: diagonal
    step_mm: 1.0
    rays: {inward: 9, outward: 6, reach: 10}
  segmentation:
    stages:
      - {scale: 0, steps: 100, moves: simplex}
    forces: {internal: 0.3, external: 0.1, rigidity: 10}

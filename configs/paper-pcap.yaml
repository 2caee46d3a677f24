# Chung and Delingette's PCA baseline, with the measure that does best on our livers.
atlas:
  reference: {refinement: 1.05}  # About 3,900 vertices, whose dual simplex mesh has the paper's 7,586.
  appearance:
    kind: pcap
    measure: linear
    variance_kept: 0.9
    step_mm: 1.0
    rays: {inward: 9, outward: 6, reach: 10}
  segmentation:
    stages:
      - {scale: 0, steps: 100, moves: simplex}
    forces: {internal: 0.3, external: 0.1, rigidity: 10}

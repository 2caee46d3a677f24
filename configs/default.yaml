# Every setting, at its default. `python train.py --help` explains each.
data:
  dataset: null
  label_folder: null
  labels: []
  cases: null
  modality: null
  orientation: null
  separate: false
  unlabelled: null
  validation: null
atlas:
  seed: 0
  reference:
    vertices: 4000
    refinement: 1.0
    direction: to_case
    rounds: 2
    round_cases: 8
    round_levels: 3
    round_iterations: 8
    currents:
      widths: [0.6, 0.3, 0.15, 0.08]
      stiffness: 0.8
      iterations: 20
      flow_steps: 4
      velocity_weight: 0.001
      stretch_weight: 0.3
  shape:
    modes: 30
    transform: similarity
    correspondences: true
    widths: [0.3, 0.25]
    affine_spread: 0.1
    smooth_modes: 120
    smooth_spread: 0.035
    smooth_decay: 0.7
    noise: 0.02
    independent_points: 400
  clustering:
    variant: hierarchical
    graph: nearest
    start: gray
    measure: mahalanobis
    neighbours: 0.14
    neighbour_weight: 0.8
    landmarks: 300
    gap: 0.15
    tolerance: 1
    least_share: 0.03
    least_modes: 3
    most_modes: 10
    ridge: 0.001
  clustered_cases: 8
  appearance:
    kind: tuned
    scales: 3
    coarsest_step: 0.08
    finest_step: 0.02
    step_mm: null
    weight: 1000.0
    rays:
      inward: 6
      outward: 5
      reach: 7
      profile: plain
      side_distance: 2.5
      linear_range: 0.2
    modes: 48
    rank: 3
    harmonics: 36
    measure: diagonal
    variance_kept: 1.0
  arrangement:
    strain: 0.08
    drift: 0.08
    drift_width: 0.6
    shift: 0.2
    growth: 0.12
    distortion: 0.08
  context:
    cell: 0.045
    levels: 6
    probes: 64
    spread: 1.8
    hidden: 256
    standardised: true
    likeness: true
  tuning:
    steps: null
    cases: 4
    rays: 56
    points: 192
    appearance_rate: 0.04
    context_rate: 0.004
    context_decay: 0.1
    augmentation:
      tilt: 0.2
      slip: 0.4
      turn: 0.15
      slide: 0.3
      stretch: 0.12
      gain: 0.25
      bias: 0.04
      bend: 0.15
      washout: 0.25
      lesions: 0.12
      noise: 0.06
      tone: 0.25
      shading: 0.35
      severity: 2.5
      mixing: 0.7
      upset: 0.06
  unlabelled:
    rounds: 3
    scans: 24
    steps: 0.4
    rate: 0.7
    cases: 3
    severity: 0.6
    least_confidence: 0.02
    least_best: 0.5
  segmentation:
    localisation:
      any_orientation: true
      turned_share: 0.7
      mirror_lead: 2.0
      candidates: 10
      rivals: 3
      rival_share: 0.3
      vote_width: 0.3
      least_error: 0.08
      sizes: [0.83, 1.0, 1.2]
      most_stretch: 1.1
    placement:
      weight: 40.0
      votes: 3.0
      unseen: 0.3
      widths: [0.4, 0.2]
      steps: 20
      rate: 0.25
      shifts: [1.0]
      sizes: [0.8, 1.25]
      naming: 0.2
      counting: 20.0
    evolution:
      generations: 0
      population: 32
      vertices: 128
      modes: 5
      shift: 0.08
      turn: 0.08
      growth: 0.05
      deformation: 0.5
      cooling: 0.85
    stages:
      - {scale: 0, steps: 5, first_width: 4.0, last_width: 1.5, vertices: 300, moves: model, reach: null}
      - {scale: 1, steps: 4, first_width: 3.0, last_width: 1.2, vertices: 600, moves: model, reach: null}
      - {scale: 2, steps: 1, first_width: 2.0, last_width: null, vertices: 900, moves: model, reach: 5}
      - {scale: 2, steps: 2, first_width: 2.5, last_width: 1.5, vertices: null, moves: free, reach: 5}
      - {scale: 2, steps: 1, first_width: 1.0, last_width: null, vertices: null, moves: free, reach: 3}
    region:
      weight: 0.12
      profiles: 1.0
      doubt: 0.003
      surest: 4.0
      cell: 0.07
      points: 7000
      settled: 6.0
      first_points: 20000
      guidance: 0.5
      guidance_width: 0.35
      lift: 6.0
      least_volume: 0.9
      most_lift: 2.0
    contact:
      weight: 0.3
      depth: 0.4
      gap: 0.08
      least_region: 0.3
      thinnest: 3.0
      firmness: 1.0
    spring: 0.005
    tension: 0.2
    forces:
      internal: 0.3
      external: 0.1
      rigidity: 10
      model_points: 1000
    confidence:
      odds: 4.4
      weights: [10.0, 1.0, 2.0, 2.0]
      least_presence: 0.15
      least_lead: 3.0
out: atlas.mpam

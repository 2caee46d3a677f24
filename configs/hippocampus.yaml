# The hippocampus in T1 MR, as the union of the Medical Segmentation Decathlon's two labels.
data:
  labels: [anterior, posterior]
  modality: mr
out: hippocampus.mpam

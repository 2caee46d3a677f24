# The left kidney in abdominal CT. The atlas's defaults follow the organ's size, so only the label is chosen here.
data:
  labels: [left kidney]
out: kidney.mpam

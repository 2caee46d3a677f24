# The liver in abdominal CT. The atlas's defaults follow the organ's size, so only the label is chosen here.
data:
  labels: [liver]
out: liver.mpam

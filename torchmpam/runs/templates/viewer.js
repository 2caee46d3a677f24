// Three planes through one case's voxels, whose axes run to the right, the front and the head.

// The axis that runs to a picture's left, the one that runs up, the one across it, and the patient's sides.
const PLANES = [[0, 1, 2, "RLAP"], [0, 2, 1, "RLSI"], [1, 2, 0, "APSI"]];

const cssColour = (parts) => `rgb(${parts.map((part) => Math.round(255 * part))})`;

function loadScript(source) {
  return new Promise((show, onerror) => {
    const script = Object.assign(document.createElement("script"), { src: source, show, onerror });
    script.onload = () => script.remove();
    document.head.append(script);
  });
}

async function unpackLabels(text) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint16Array(await new Response(stream).arrayBuffer());
}

async function unpackSlices(source, [width, height, depth]) {
  const image = Object.assign(new Image(), { src: source });
  await image.decode();
  const context = new OffscreenCanvas(image.width, image.height).getContext("2d");
  context.drawImage(image, 0, 0);
  const { data } = context.getImageData(0, 0, image.width, image.height);
  const columns = image.width / width, grey = new Uint8Array(width * height * depth);
  for (let z = 0, index = 0; z < depth; z++) {
    for (let y = 0; y < height; y++) {
      const row = (Math.floor(z / columns) * height + y) * image.width + (z % columns) * width;
      for (let x = 0; x < width; x++) grey[index++] = data[4 * (row + x)];
    }
  }
  return grey;
}

async function loadCase(name) {
  const stored = await loadScript(`${folder}/${encodeURIComponent(name)}.js`);
  const [grey, labels, reference] = await Promise.all([
    unpackSlices(stored.slices, stored.shape), unpackLabels(stored.labels), stored.reference && unpackLabels(stored.reference),
  ]);
  return { ...stored, grey, labels, reference };
}

class Viewer {
  scan = null;
  place = [0, 0, 0];
  active = 0;
  showsOutlines = true;

  constructor(figures) {
    this.canvases = figures.map((figure) => figure.querySelector("canvas"));
    this.sliders = figures.map((figure) => figure.querySelector("input"));
    this.canvases.forEach((canvas, plane) => {
      canvas.onwheel = (event) => { event.preventDefault(); this.scroll(-Math.sign(event.deltaY), plane); };
      canvas.onclick = (event) => this.point(plane, event);
      this.sliders[plane].oninput = ({ target }) => this.scroll(target.value - this.place[PLANES[plane][2]], plane);
    });
  }

  show(scan, place) {
    this.scan = scan;
    this.place = [...(place ?? scan?.shape.map((size) => size >> 1) ?? this.place)];
    this.draw();
  }

  scroll(slices, plane = this.active) {
    this.active = plane;
    this.move(PLANES[plane][2], this.place[PLANES[plane][2]] + slices);
    this.draw();
  }

  move(axis, voxel) {
    if (this.scan) this.place[axis] = Math.min(Math.max(voxel, 0), this.scan.shape[axis] - 1);
  }

  point(plane, { offsetX, offsetY, target }) {
    if (!this.scan) return;
    const scale = target.width / target.clientWidth;
    const { x, y } = this.transform(plane).inverse().transformPoint({ x: offsetX * scale, y: offsetY * scale });
    this.move(PLANES[plane][0], Math.floor(x));
    this.move(PLANES[plane][1], Math.floor(y));
    this.scroll(0, plane);
  }

  // From a plane's voxels to its canvas.
  transform(plane) {
    const { shape, spacing } = this.scan, [across, up] = PLANES[plane], side = this.canvases[plane].width;
    const zoom = side / Math.max(shape[across] * spacing[across], shape[up] * spacing[up]);
    return new DOMMatrix().translate(side / 2, side / 2).scale(-zoom * spacing[across], -zoom * spacing[up])
      .translate(-shape[across] / 2, -shape[up] / 2);
  }

  draw() {
    this.canvases.forEach((canvas, plane) => {
      canvas.classList.toggle("active", plane === this.active);
      canvas.getContext("2d").reset();
      if (this.scan) this.drawPlane(canvas.getContext("2d"), plane);
    });
  }

  drawPlane(context, plane) {
    const { shape, grey, labels, reference, structures } = this.scan, [across, up, through, sides] = PLANES[plane];
    const strides = [1, shape[0], shape[0] * shape[1]], width = shape[across], height = shape[up];
    const at = (voxels, x, y) => x < 0 || y < 0 || x >= width || y >= height
      ? 0 : voxels[x * strides[across] + y * strides[up] + this.place[through] * strides[through]];
    Object.assign(this.sliders[plane], { max: shape[through] - 1, value: this.place[through] });

    const image = new ImageData(width, height), pixels = new Uint32Array(image.data.buffer);
    pixels.forEach((_, index) => { pixels[index] = 0xff000000 | 0x010101 * at(grey, index % width, Math.floor(index / width)); });
    const slice = new OffscreenCanvas(width, height), transform = this.transform(plane);
    slice.getContext("2d").putImageData(image, 0, 0);
    context.setTransform(transform);
    context.drawImage(slice, 0, 0);
    context.resetTransform();

    const outline = (voxels, colourOf) => {
      const paths = new Map();
      for (let y = 0; y < height; y++) for (let x = 0; x < width; x++) {
        const value = at(voxels, x, y);
        if (!value) continue;
        const path = paths.get(value) ?? paths.set(value, new Path2D()).get(value);
        for (const side of [0, 1]) {
          if (at(voxels, x + 2 * side - 1, y) !== value) { path.moveTo(x + side, y); path.lineTo(x + side, y + 1); }
          if (at(voxels, x, y + 2 * side - 1) !== value) { path.moveTo(x, y + side); path.lineTo(x + 1, y + side); }
        }
      }
      for (const [value, path] of paths) {
        const placed = new Path2D();
        placed.addPath(path, transform);
        context.strokeStyle = colourOf(value);
        context.stroke(placed);
      }
    };
    if (this.showsOutlines) {
      if (reference) outline(reference, () => "#fff");
      context.lineWidth = 2;
      outline(labels, (value) => cssColour(structures.find((each) => each.value === value).colour));
      const { x, y } = transform.transformPoint({ x: this.place[across] + 0.5, y: this.place[up] + 0.5 });
      context.strokeStyle = "#ff0";
      context.strokeRect(x - 4, y - 4, 8, 8);
    }
    const side = context.canvas.width;
    Object.assign(context, { font: "18px sans-serif", fillStyle: "#fff", textAlign: "center", textBaseline: "middle", shadowColor: "#000", shadowBlur: 4 });
    [[12, side / 2], [side - 12, side / 2], [side / 2, 14], [side / 2, side - 12]]
      .forEach(([x, y], index) => context.fillText(sides[index], x, y));
  }
}

const controls = document.querySelector("#controls");
const layerStyle = document.head.appendChild(document.createElement("style"));

function applyControls() {
  const state = new FormData(controls);
  const layers = [state.get("layer"), state.get("edges"), state.has("error") && "error"];
  const visible = layers.filter(Boolean).map((name) => `[data-layer="${name}"]`);
  layerStyle.textContent = `.viewer [data-layer]:not(${visible}) { display: none; }`;
  for (const name of ["error", "zoom"]) document.body.classList.toggle(name, state.has(name));
}

/** Toggle the checkbox `name`, or select the next radio button of that name. */
function advanceControl(name) {
  const inputs = [...controls.querySelectorAll(`[name="${name}"]`)];
  inputs[(inputs.findIndex((input) => input.checked) + 1) % inputs.length]?.click();
}

function loadImages(article) {
  for (const script of article.querySelectorAll(".layers script")) {
    const images = Object.entries(JSON.parse(script.textContent)).map(([layer, src]) => {
      const image = Object.assign(new Image(), { src, alt: layer, decoding: "sync" });
      image.dataset.layer = layer;
      return image;
    });
    script.replaceWith(...images);
  }
}

/** Sort the rows and the scans by the column of `header`. Empty cells always come last. */
function sortScans(header) {
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  for (const other of header.parentElement.cells) other.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  const isNumber = header.classList.contains("number");
  const compare = isNumber ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
  const getText = (row) => row.cells[header.cellIndex].textContent.trim();
  const body = document.querySelector("tbody");
  const rows = [...body.rows].sort((first, second) => {
    const [a, b] = [getText(first), getText(second)];
    return a && b ? sign * compare(a, b) : !a - !b;
  });
  body.append(...rows);
  const articles = rows.map((row) => document.getElementById(row.dataset.scan));
  document.querySelector("#scans").append(...articles);
}

const observer = new IntersectionObserver(
  (entries) => entries.forEach((entry) => entry.isIntersecting && loadImages(entry.target)),
  { rootMargin: "1500px" },
);
for (const article of document.querySelectorAll("article")) observer.observe(article);

controls.addEventListener("change", applyControls);
document.addEventListener("click", ({ target }) => {
  if (target.closest("th")) sortScans(target.closest("th"));
  if (target.closest(".viewer")) advanceControl("layer");
});
document.addEventListener("keydown", ({ key, ctrlKey, metaKey, altKey }) => {
  const name = { s: "layer", e: "error", r: "edges", m: "zoom" }[key];
  if (name && !(ctrlKey || metaKey || altKey)) advanceControl(name);
});
document.addEventListener("pointermove", ({ target, clientX, clientY }) => {
  const figure = target.closest?.(".planes figure");
  if (!figure) return;
  const { left, top } = figure.getBoundingClientRect();
  figure.querySelector(".layers").style.transformOrigin = `${clientX - left}px ${clientY - top}px`;
});
applyControls();
document.body.classList.add("ready");

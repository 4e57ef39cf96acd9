// The images that wait to be sent with the chat's next message: chosen, pasted or dropped.

import { attributed, byId, el } from "../dom.js";

const [tray, picker] = ["attached", "image-files"].map(byId);

/** Removes the waiting images from the tray, and returns them as elements. */
export function takeImages() {
  const images = [...tray.querySelectorAll("img")];
  tray.replaceChildren();
  return images;
}

export function attachImage(image) {
  const button = attributed(el("button", image), { type: "button", title: `Remove ${image.alt}` });
  button.addEventListener("click", () => button.remove());
  tray.append(button);
}

export const hasImages = () => tray.hasChildNodes();

/** The gateway judges each file, so that one which is no image gets its explanation. */
function attachFiles(files) {
  for (const file of files) {
    const image = attributed(el("img"), { alt: file.name });
    const reader = new FileReader();
    reader.addEventListener("load", () => (image.src = reader.result));
    reader.addEventListener("error", () => image.parentElement.remove());
    reader.readAsDataURL(file);
    attachImage(image);
  }
}

byId("attach").addEventListener("click", () => picker.click());
picker.addEventListener("change", () => {
  attachFiles(picker.files);
  picker.value = "";
});
byId("message").addEventListener("paste", ({ clipboardData }) => {
  // Office programs copy a picture of the selected text along with it.
  if (!clipboardData.types.includes("text/plain")) attachFiles(clipboardData.files);
});
for (const name of ["dragover", "drop"]) {
  byId("chat").addEventListener(name, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (name === "drop") attachFiles(event.dataTransfer.files);
  });
}

// Copies a command to the clipboard.

export async function copyCommand(button) {
  const command = button.previousElementSibling;
  let isCopied = true;
  try {
    await navigator.clipboard.writeText(command.textContent);
  } catch {
    // navigator.clipboard is undefined over plain HTTP on a non-loopback host.
    getSelection().selectAllChildren(command);
    isCopied = document.execCommand("copy");
  }
  button.textContent = isCopied ? "Copied" : "Copy failed";
  setTimeout(() => (button.textContent = "Copy"), 3000);
}

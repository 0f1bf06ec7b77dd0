// Keeps input that was meant for the previous view from activating a button that has just replaced it.

const DELAY_MS = 1000;

document.addEventListener("visibilitychange", () => {
  for (const container of document.querySelectorAll("[data-delayed]")) container.dispatchEvent(new Event("reshown"));
});

/**
 * Makes the `buttons` in `container` ignore activation until they have been visible, and not pressed, for DELAY_MS.
 * It sets aria-disabled, not disabled, so that they stay in the tab order.
 */
export function delayActivation(container, buttons) {
  let [enabled, pressedEarly, timer] = [false, false, undefined];

  function setEnabled(value) {
    enabled = value;
    for (const button of buttons) button.ariaDisabled = String(!value);
  }

  function restartDelay() {
    clearTimeout(timer);
    setEnabled(false);
    if (!document.hidden) timer = setTimeout(setEnabled, DELAY_MS, true);
  }

  function recordPress(event) {
    if (event.type === "keydown" && !["Enter", " "].includes(event.key)) return;
    if (event.repeat) return event.preventDefault();
    pressedEarly = !enabled;
    if (pressedEarly) restartDelay();
  }

  function filterClick(event) {
    // detail counts the clicks of a double-click, whose interval is a user setting and may exceed DELAY_MS.
    if (!enabled || pressedEarly || event.detail > 1) event.stopImmediatePropagation();
    pressedEarly = false;
  }

  for (const button of buttons) {
    button.addEventListener("pointerdown", recordPress);
    button.addEventListener("keydown", recordPress);
    button.addEventListener("click", filterClick, { capture: true });
  }
  container.dataset.delayed = "";
  container.addEventListener("reshown", restartDelay);
  restartDelay();
}

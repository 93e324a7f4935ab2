// The search runs in a Worker, which browsers refuse to start from a file on disk. They do load
// scripts from disk, so this stand-in runs the worker's script in a hidden frame.
if (location.protocol === "file:") {
  window.Worker = class {
    constructor(url) {
      this.frame = document.createElement("iframe");
      this.frame.hidden = true;
      document.body.append(this.frame);

      const inside = this.frame.contentWindow;
      inside.postMessage = (data) => this.onmessage?.({ data: structuredClone(data) });
      const script = inside.document.createElement("script");
      script.src = url;
      this.loaded = new Promise((resolve) => script.addEventListener("load", resolve));
      inside.document.head.append(script);
    }

    async postMessage(message) {
      const data = structuredClone(message);
      await this.loaded;
      this.frame.contentWindow?.onmessage({ data });
    }

    terminate() {
      this.frame.remove();
    }
  };
}

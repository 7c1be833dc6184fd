// Browsers refuse workers to a page that is opened as a file, so the search runs in a hidden frame.
// Zensical goes by this file's name: under another, it would load such a script from the network.
if (location.protocol === "file:") {
  window.Worker = class {
    constructor(url) {
      this.frame = Object.assign(document.createElement("iframe"), { hidden: true });
      document.body.append(this.frame);
      const scope = this.frame.contentWindow;
      scope.postMessage = (data) => this.onmessage?.({ data: structuredClone(data) });
      this.loaded = new Promise((onload) => {
        scope.document.head.append(Object.assign(document.createElement("script"), { src: url, onload }));
      });
    }

    async postMessage(message) {
      const data = structuredClone(message);
      await this.loaded;
      this.frame.contentWindow?.dispatchEvent(new MessageEvent("message", { data }));
    }

    terminate() {
      this.frame.remove();
    }
  };
}

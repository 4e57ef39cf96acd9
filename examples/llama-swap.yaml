# For `llama-swap --config`. It starts the command for a request's model, and polls /health.

# A first start may build a card's back end. Run `evener setup` beforehand, or allow for that here.
healthCheckTimeout: 900

models:
  large:
    cmd: evener serve /srv/models/large-moe.gguf --port ${PORT} --alias large --context 128k
    proxy: http://127.0.0.1:${PORT}
    ttl: 1800
  small:
    cmd: llama-server -m /srv/models/small.gguf --port ${PORT}

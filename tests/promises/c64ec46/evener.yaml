# For `evener serve --config`. Each name is a flag's, and `evener serve -h` lists them.
model: /srv/models/model.gguf
alias: local
context: 128k
slots: 2
kv: q8_0
log-level: info

temperature: 0.6
top-k: 20
reasoning-budget: 4k

# To serve other hosts:
# host: 0.0.0.0
# api-key: ...

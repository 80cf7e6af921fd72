{% set version = addon.version or "3.7.23" %}
manifests: [{{ "https://raw.githubusercontent.com/traefik/traefik/v" ~ version ~ "/docs/content/reference/dynamic-configuration/kubernetes-crd-definition-v1.yml" }}]

{% set version = addon.version or "3.32.3" %}
{% set base_url = "https://raw.githubusercontent.com/projectcalico/calico/v" ~ version ~ "/manifests/" %}
{% set crds = "v1_crd_projectcalico_org.yaml" if version >= "3.32" else "operator-crds.yaml" %}
{% set encapsulation = {"vxlan": "VXLAN", "ipip": "IPIP", "direct": "None"}[network.routing] %}
manifests: [{{ base_url ~ crds }}, {{ base_url ~ "tigera-operator.yaml" }}]
installs_crds_at_run_time: true
# What the operator deploys for the objects below. From 3.33, `calico` replaces most of the separate images.
images:
{% if version >= "3.33" %}
{% set names = ["calico", "node", "third-party-cni-plugins"] %}
{% else %}
{% set names = ["apiserver", "cni", "kube-controllers", "node", "pod2daemon-flexvol", "typha"] %}
{% endif %}
{% for name in names %}
  - {{ "quay.io/calico/" ~ name ~ ":v" ~ version }}
{% endfor %}
objects:
  - apiVersion: operator.tigera.io/v1
    kind: Installation
    metadata: { name: default }
    spec:
      # The operator's default differs between releases, and `images` must match it.
      registry: quay.io/
      kubeletVolumePluginPath: None
      calicoNetwork:
        # To match kube-proxy's mode.
        linuxDataplane: Nftables
        bgp: {{ "Disabled" if network.routing == "vxlan" else "Enabled" }}
{% if network.mtu %}
        mtu: {{ network.mtu }}
{% endif %}
        nodeAddressAutodetectionV4: { kubernetes: NodeInternalIP }
{% if network.pods6 %}
        nodeAddressAutodetectionV6: { kubernetes: NodeInternalIP }
{% endif %}
        ipPools:
          - { name: default-ipv4-ippool, cidr: {{ network.pods }}, encapsulation: {{ encapsulation }}, natOutgoing: Enabled }
{% if network.pods6 %}
          - { name: default-ipv6-ippool, cidr: {{ network.pods6 }}, encapsulation: {{ encapsulation }}, natOutgoing: Enabled }
{% endif %}
  - { apiVersion: operator.tigera.io/v1, kind: APIServer, metadata: { name: default }, spec: {} }

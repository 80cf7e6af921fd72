apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: nftables
clientConnection: { kubeconfig: /etc/kubernetes/kube-proxy.conf }
hostnameOverride: {{ node.name }}
bindAddress: {{ node.address }}
clusterCIDR: {{ cluster.all_pods }}
{% if cluster.vip and "master" in node.roles %}
nodePortAddresses:
  - {{ node.address ~ "/32" }}
  - {{ cluster.vip ~ "/32" }}
{% if node.address6 %}
  - {{ node.address6 ~ "/128" }}
{% endif %}
{% endif %}
